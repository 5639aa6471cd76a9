"""What the sampling fields mean, in Python floats and a token at a time. It shares no code with omnirun."""

import math


def distribution(logits, prompt, output, request, eos):
    """Each token's probability of coming next. Empty if there is none."""
    scores = {}
    for token, score in enumerate(logits):
        if request.allowed_token_ids is not None and token not in request.allowed_token_ids:
            continue
        if any([*output, token][-len(word) :] == word for word in request.bad_words or ()):
            continue
        if len(output) < (request.min_tokens or 0) and token in (eos, *(request.stop_token_ids or ())):
            continue
        score += (request.logit_bias or {}).get(token, 0)
        if request.repetition_penalty and token in prompt + output:
            score = score / request.repetition_penalty if score > 0 else score * request.repetition_penalty
        score -= (request.frequency_penalty or 0) * output.count(token)
        score -= (request.presence_penalty or 0) * (token in output)
        scores[token] = score
    if not scores:
        return {}
    best = max(scores, key=scores.get)
    if request.temperature < 1e-5:
        return {best: 1.0}

    weights = {token: math.exp((score - scores[best]) / request.temperature) for token, score in scores.items()}
    weights = {token: weight for token, weight in weights.items() if weight >= (request.min_p or 0)}
    if 0 < (request.top_k or 0) < len(weights):
        kth = sorted(weights.values())[-request.top_k]
        weights = {token: weight for token, weight in weights.items() if weight >= kth}
    total, dropped = sum(weights.values()), 0
    for token in sorted(weights, key=weights.get)[:-1]:
        dropped += weights[token] / total
        if dropped <= 1 - (request.top_p or 1):
            del weights[token]
    total = sum(weights.values())
    return {token: weight / total for token, weight in weights.items()}


def noise(seed, position, token):
    """The Exp(1) number that a token's probability is divided by, from SplitMix64."""

    def mix(x):
        x %= 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    return -math.log(1 - ((mix(mix(mix(seed) + 256 * position) + token) >> 32) + 0.5) / 2**32)


def next_token(logits, prompt, output, request, eos):
    chances = distribution(logits, prompt, output, request, eos)
    position = len(prompt) + len(output) - 1
    return max(chances, key=lambda token: chances[token] / noise(request.seed, position, token), default=-1)
