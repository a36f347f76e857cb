config: null
