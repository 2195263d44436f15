"""Chat templates for a base model that has none."""

from typing import NamedTuple


class Bundled(NamedTuple):
    source: str
    tokens: tuple[str, ...]  # added to a tokenizer that lacks them
    summary: str


_CHATML = r"""{{- bos_token if add_bos else '' -}}
{%- if tools -%}
    {{- '<|im_start|>system\nThese tools can be called:\n<tools>\n' -}}
    {%- for tool in tools -%}{{ tool | tojson }}{{ '\n' }}{%- endfor -%}
    {{- '</tools><|im_end|>\n' -}}
{%- endif -%}
{%- for message in messages -%}
    {{- '<|im_start|>' + message.role + '\n' + (message.content or '') -}}
    {%- for call in message.tool_calls or [] -%}
        {{- '\n' if message.content or not loop.first else '' -}}
        {{- '<tool_call>\n{"name": ' + call.function.name | tojson + ', "arguments": ' -}}
        {{- call.function.arguments if call.function.arguments is string else call.function.arguments | tojson -}}
        {{- '}\n</tool_call>' -}}
    {%- endfor -%}
    {{- '<|im_end|>\n' -}}
{%- endfor -%}
{{- '<|im_start|>assistant\n' if add_generation_prompt else '' -}}"""

_LLAMA3 = r"""{{- bos_token if add_bos else '' -}}
{%- for message in messages -%}
    {{- '<|start_header_id|>' + message.role + '<|end_header_id|>\n\n' + message.content | trim + '<|eot_id|>' -}}
{%- endfor -%}
{{- '<|start_header_id|>assistant<|end_header_id|>\n\n' if add_generation_prompt else '' -}}"""

_PLAIN = r"""{{- bos_token if add_bos else '' -}}
{%- for message in messages -%}
    {{- message.role | capitalize + ':\n' + message.content -}}
    {{- eos_token + '\n' if message.role == 'assistant' else '\n\n' -}}
{%- endfor -%}
{{- 'Assistant:\n' if add_generation_prompt else '' -}}"""

_RAW = r"""{{- bos_token if add_bos else '' -}}
{%- for message in messages -%}
    {{- message.content + {'assistant': eos_token, 'system': '\n\n'}.get(message.role, '') -}}
{%- endfor -%}"""

BUNDLED = {
    "chatml": Bundled(_CHATML, ("<|im_start|>", "<|im_end|>"), "the most common format, with tools"),
    "llama3": Bundled(_LLAMA3, ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"), "Llama 3's headers"),
    "plain": Bundled(_PLAIN, (), "User: and Assistant: lines; adds no tokens"),
    "raw": Bundled(_RAW, (), "the prompt, then the answer, with nothing between"),
}


def bundled_source(name: str, add_bos: bool) -> str:
    """`add_bos` is whether the model expects every text to open with its beginning-of-text token."""
    opening = "{{- bos_token -}}\n" if add_bos else ""
    return BUNDLED[name].source.replace("{{- bos_token if add_bos else '' -}}\n", opening)
