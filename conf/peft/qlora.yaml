method: qlora
