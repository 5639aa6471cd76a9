"""Chat templates, against transformers' own rendering."""

import json

import pytest
import transformers

from omnirun.errors import RequestError
from omnirun.models.loading.checkpoint import ModelConfig, find_checkpoint
from omnirun.models.text.vocabulary import load_vocabulary
from tests.helpers.support import SMOLLM2, download

CHAT = [{"role": "system", "content": "Sé <brief> & 简单"}, {"role": "user", "content": "{{ 1 + 1 }}\n"}]
TEMPLATE = """\
{{ bos_token }}{% if tools is not none %}tools{% endif %}{{ strftime_now("%Y") | length }}
{% for message in messages %}
    {% if loop.index > 5 %}{% break %}{% endif %}
    {% if message.role == "tool" %}{{ raise_exception("no tools here") }}{% endif %}
    {% generation %}{{ message | tojson }} {{ message | tojson(indent=1) }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}assistant:{% endif %}
"""


@pytest.mark.parametrize("kept_in", ["its own", "jinja", "config", "named"])
def test_a_template_renders_as_in_transformers(tmp_path, kept_in):
    for name in "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json":
        (tmp_path / name).write_bytes((download(SMOLLM2) / name).read_bytes())
    config = json.loads((tmp_path / "tokenizer_config.json").read_text())
    if kept_in == "jinja":
        (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    elif kept_in != "its own":
        named = [{"name": "tool_use", "template": "other"}, {"name": "default", "template": TEMPLATE}]
        config["chat_template"] = named if kept_in == "named" else TEMPLATE
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))

    checkpoint = find_checkpoint(ModelConfig(path=str(tmp_path)), with_weights=False)
    render = load_vocabulary(checkpoint, 49152, frozenset({2})).render_chat
    reference = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert render(CHAT) == reference.apply_chat_template(CHAT, add_generation_prompt=True, tokenize=False)
    if kept_in != "its own":
        with pytest.raises(RequestError, match="no tools here"):
            render([{"role": "tool", "content": ""}])
