"""What transformers gives for a prompt."""

import torch


@torch.no_grad()
def greedy_reference(model, prompt, count):
    """Greedy tokens, and every layer's hidden states and the logits for the positions fed."""
    ids = torch.tensor([prompt])
    ids = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)
    output = model(ids[:, :-1], output_hidden_states=True)
    return ids[0, len(prompt) :].tolist(), [x[0] for x in output.hidden_states], output.logits[0]
