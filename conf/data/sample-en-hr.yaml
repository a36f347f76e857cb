path: sample:en-hr
source_lang: en
target_lang: hr
