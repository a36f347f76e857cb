method: lora
