"""What the families share for text: a causal language model's head, tokenizer, chat template, tools and grammars."""
