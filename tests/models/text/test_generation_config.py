"""The keys of generation_config.json, against transformers' `generate`."""

import copy

import pytest
import torch
import transformers

from omnirun import ConfigError, Request
from omnirun.cli.main import main
from tests.helpers.support import TINY_TTS, arguments, copy_checkpoint, edit_json, load
from tests.helpers.tiny_chat import TinyChat

PROMPT = [97, 98, 99, 97, 98, 100, 97]


@pytest.fixture(scope="module")
def chat(make_text_model):
    return TinyChat(make_text_model, "plain")


def with_keys(source, tmp_path, **keys):
    folder = copy_checkpoint(source, tmp_path / "model")
    edit_json(folder / "generation_config.json", **keys)
    return folder


def generated(model, config, **options):
    ids = torch.tensor([PROMPT])
    output = model.generate(ids, copy.deepcopy(config), attention_mask=torch.ones_like(ids), **options)
    return output[0, len(PROMPT) :].tolist()


@pytest.fixture(scope="module")
def usual(chat):
    return generated(chat.model, chat.model.generation_config, max_new_tokens=24)


# Each gives keys that change the usual answer.
CASES = {
    "no_repeat_ngram_size": lambda usual: {"no_repeat_ngram_size": 2, "sequence_bias": [[[97], 9.0], [[98], 8.0]]},
    "no repeated token": lambda usual: {"no_repeat_ngram_size": 1, "sequence_bias": [[[97], 9.0], [[7], 8.0]]},
    "suppress_tokens": lambda usual: {"suppress_tokens": [usual[2], 100_000]},
    "begin_suppress_tokens": lambda usual: {"begin_suppress_tokens": [usual[0], 7], "sequence_bias": [[[7], 20.0]]},
    "bad_words_ids": lambda usual: {"bad_words_ids": [[PROMPT[-1], usual[0]], usual[3:5]]},
    "a bad token": lambda usual: {"bad_words_ids": [[usual[1]], [256]], "sequence_bias": [[[256], 3.0]]},
    "sequence_bias": lambda usual: {"sequence_bias": [[[*usual[1:3], 7], 50.0]]},
    "min_new_tokens": lambda usual: {"min_new_tokens": 3, "min_length": 20, "sequence_bias": [[[256], 50.0]]},
    "min_length": lambda usual: {"min_length": 12, "sequence_bias": [[[256], 50.0]]},
    "max_length": lambda usual: {"max_length": 12, "max_new_tokens": None},
}


@pytest.mark.parametrize("case", CASES)
def test_a_key_has_the_effect_that_it_has_in_transformers(chat, usual, tmp_path, case):
    folder = with_keys(chat.folder, tmp_path, **{"max_new_tokens": 24} | CASES[case](usual))
    expected = generated(chat.model, transformers.GenerationConfig.from_pretrained(folder))
    setting = "runner.drafter.max_tokens=3" if "repeat" in case else "scheduler.overlap=true"
    with load("ar", folder, setting, "model.max_len=64", mode="kernels") as engine:
        [result] = engine.generate([Request(token_ids=PROMPT)])
    assert result.token_ids == expected != usual


def test_stop_strings_end_the_text_and_keys_without_an_effect_are_accepted(chat, tmp_path):
    idle = {"num_beams": 1, "max_length": 20, "typical_p": 0.5, "force_words_ids": [], "guidance_scale": None}
    keys = {"stop_strings": ["b"], "sequence_bias": [[[97], 50.0], [[97] * 20 + [98], 100.0]]}
    with load("ar", with_keys(chat.folder, tmp_path, **idle, **keys), mode="kernels") as engine:
        [result] = engine.generate([Request(token_ids=[99])])
    assert (result.text, result.finish_reason) == ("a" * 20, "stop")


def test_any_other_key_is_refused_by_name_until_the_user_does_without_it(chat, tmp_path):
    folder = with_keys(chat.folder, tmp_path, num_beams=4, do_sample=True, typical_p=0.5)
    with pytest.raises(ConfigError, match=r"sets num_beams, typical_p, .* model\.strict_generation=false"):
        load("ar", folder)
    files = "text=Hi", "request.max_tokens=1", f"output={tmp_path / 'out'}", "model.strict_generation=false"
    assert main(["+runner=ar", *arguments("ar", folder, *files, mode="kernels")]) == 0
    # A folder that was begun when such keys were dropped in silence must resume with the setting.
    assert "strict_generation" not in (tmp_path / "out" / "job.json").read_text()


def test_a_talker_refuses_the_keys_that_only_a_text_model_obeys(tmp_path):
    with pytest.raises(ConfigError, match="sets no_repeat_ngram_size, suppress_tokens,"):
        load("ar_mtp", with_keys(TINY_TTS, tmp_path, no_repeat_ngram_size=3, suppress_tokens=[1]))
