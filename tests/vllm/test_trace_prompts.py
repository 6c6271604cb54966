"""`kvstore trace convert` finds the tokens that vLLM's own code makes of a chat request."""

import pytest
from releases import template_settings
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, PreTrainedTokenizerFast
from vllm.config import ModelConfig
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.renderers.chat_utils import parse_chat_messages
from vllm.renderers.hf import safe_apply_chat_template

from kvstore.analysis.trace.prompts import PromptTokenizer

TEMPLATE = """{{ tools | tojson }} {{ enable_thinking }} {{ reasoning_effort }}
{%- for message in messages %}
{{ message.role }} {{ message.name }} {{ message.tool_call_id }}: {{ message.content }}
{%- for call in message.tool_calls or [] %}{{ call.id }} {{ call.function.name }}
{{ call.function.arguments | tojson }}{% endfor %}{{ message.reasoning_content }}
{%- endfor %}{{ add_generation_prompt }}"""
ASK = {"role": "user", "content": "Is it warm in Köln?", "name": "ann"}
PARTS = [{"type": "text", "text": text} for text in ("Be brief.", "", "Be kind.")]
TOOL = {"function": {"parameters": {"type": "object"}, "name": "weather"}, "type": "function"}


def called(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    return [
        ASK,
        {"role": "assistant", "content": None, "tool_calls": [call], "reasoning": "Look it up."},
        {"role": "tool", "tool_call_id": "1", "content": PARTS},
    ]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its tokenizer makes a token of each byte, so that any difference in the text shows."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    each_byte = Tokenizer(models.BPE({byte: n for n, byte in enumerate(alphabet)}, []))
    each_byte.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=each_byte, chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder := tmp_path_factory.mktemp("model"))
    LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained(folder)
    return ModelConfig(str(folder), dtype="float32"), tokenizer, PromptTokenizer(str(folder))


@pytest.mark.parametrize(
    "body",
    [
        {"messages": [{"role": "system", "content": PARTS}, ASK]},
        {"messages": [{"role": "developer", "content": "Be brief."}, ASK]},
        {"messages": called('{"city":"Köln"}'), "tools": [TOOL]},
        {"messages": called("{cut"), "tools": [TOOL], "add_generation_prompt": False},
        {"messages": [ASK], "reasoning_effort": "low"},
        {"messages": [ASK], "chat_template_kwargs": {"enable_thinking": False}},
    ],
    ids=["parts", "developer", "tools", "broken arguments", "effort", "settings"],
)
def test_a_chat_has_vllms_tokens(model, body):
    config, tokenizer, ours = model
    [tokens] = ours.prompts(body)
    request = ChatCompletionRequest(**body)
    conversation, *_ = parse_chat_messages(request.messages, config, "string")
    settings = template_settings(request)
    tools = request.tools and [tool.model_dump() for tool in request.tools]
    assert tokens == safe_apply_chat_template(
        config, tokenizer, conversation, tools=tools, **settings
    )
