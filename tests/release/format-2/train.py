from pathlib import Path

import peft
import transformers

import batchyard

transformers.set_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained("tiny")
model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained("tiny"), peft.LoraConfig(r=2))
arguments = transformers.TrainingArguments(
    "out", use_cpu=True, max_steps=60, learning_rate=1e-2, logging_steps=1, disable_tqdm=True
)
examples = [tokenizer(line) for line in Path("pairs.tsv").read_text().splitlines()]
collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
batchyard.train(transformers.Trainer(model, arguments, collator, examples))
