# Instruction language, then source language (or `any`), then templates.
en:
  any:
    - "Translate {source_language} into {target_language}.\n{source_language}: {input}\n{target_language}: {output}"
hr:
  en:
    - "Prevedi s engleskoga na hrvatski.\nEngleski: {input}\nHrvatski: {output}"
  hr:
    - "Prevedi s hrvatskoga na engleski.\nHrvatski: {input}\nEngleski: {output}"
