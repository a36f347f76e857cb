name: translate
