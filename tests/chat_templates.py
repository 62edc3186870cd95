"""Chat templates written for these tests in the styles of well-known models. « and » stand round a turn."""

_CALLS = "{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}"
_TOOLS = "{% if tools %}<|start|>system\n{{ tools | tojson }}<|end|>\n{% endif %}"
_ASK = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"

STYLES = {
    "chatml": _TOOLS + "{% for m in messages %}<|start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' %}«{{ m.content }}" + _CALLS + "<|end|>»{% else %}{{ m.content }}<|end|>{% endif %}"
    "{{ '\\n' }}{% endfor %}" + _ASK,
    # Qwen 3: reasoning is cut from the turns before the last question, and the last turn always has a block for it.
    "rewriting": "{% set last = namespace(question=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set last.question = loop.index0 %}{% endif %}{% endfor %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{% if m.role != 'assistant' %}{{ m.content }}<|end|>{% else %}«"
    "{% set parts = m.content.split('</think>') %}{% if loop.index0 > last.question %}"
    "<think>{{ parts[0].replace('<think>', '') if parts[1:] }}</think>{% endif %}{{ parts[-1] }}" + _CALLS + "<|end|>»"
    "{% endif %}{{ '\\n' }}{% endfor %}" + _ASK,
    # Llama 2 and Mistral: the assistant has no header, and the system text joins the first question.
    "brackets": "{% set system = messages[0].content + '\\n\\n' if messages[0].role == 'system' else '' %}"
    "{% for m in messages[1 if system else 0:] %}{% if m.role == 'assistant' %}"
    "{{ ' ' }}«{{ m.content | trim }}" + _CALLS + " {{ eos_token }}»{% else %}"
    "{{ bos_token }}[INST] {{ system if loop.first }}{{ m.content | trim }} [/INST]{% endif %}{% endfor %}",
    # Llama 3 and Gemma: a BOS, trimmed text, another name for the role.
    "trimming": "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}<|start|>model<|sep|>\n\n"
    "«{{ m.content | trim }}" + _CALLS + "<|end|>»{% continue %}{% endif %}"
    "<|start|>{{ m.role }}<|sep|>\n\n{{ m.content | trim }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>model<|sep|>\n\n{% endif %}",
    # Phi: an EOS after the last turn's own end.
    "final_eos": "{% for m in messages %}<|start|>{{ m.role }}\n{% if m.role == 'assistant' %}«{{ m.content }}" + _CALLS
    + "<|end|>»{% else %}{{ m.content }}<|end|>{% endif %}{{ '\\n' }}"
    "{% if loop.last and not add_generation_prompt %}{{ eos_token }}{% endif %}{% endfor %}" + _ASK,
    # DeepSeek: the header is written with the question, and a mark closes the tools' output in the assistant's branch.
    "after_tools": "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}"
    "{{ '<|sep|>' if not loop.first and loop.previtem.role == 'tool' }}«{{ m.content }}" + _CALLS + "{{ eos_token }}»"
    "{% elif m.role == 'user' %}<|user|>{{ m.content }}<|bot|>{% else %}{{ m.content }}{% endif %}{% endfor %}"
    "{{ '<|sep|>' if add_generation_prompt and messages[-1].role == 'tool' }}",
    # gpt-oss: the model writes the channel, a loop looks ahead, and the end token depends on what follows.
    "channels": "{% for m in messages %}<|start|>{{ m.role }}{% if m.role == 'assistant' %}«"
    "{% set later = namespace(count=0) %}{% for other in messages[loop.index:] %}{% set later.count = 1 %}{% endfor %}"
    "<|sep|>{{ 'call' if m.tool_calls else 'final' }}<|sep|>{{ m.content }}" + _CALLS
    + "{{ '<|end|>' if later.count else eos_token }}»{% else %}<|sep|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{{ '<|start|>assistant' if add_generation_prompt }}",
    # GLM: nothing ends a turn but the next role's token.
    "no_end": "{% for m in messages %}{% if m.role == 'assistant' %}<|bot|>«{{ m.content }}" + _CALLS + "»{% else %}"
    "{% if not loop.first and loop.previtem.role == 'assistant' %}«<|user|>»{% else %}<|user|>{% endif %}"
    "{{ m.content }}{% endif %}{% endfor %}{{ '<|bot|>' if add_generation_prompt }}",
    # Each turn writes the header of the next.
    "header_ahead": "<|user|>\n{% for m in messages %}{% if m.role == 'assistant' %}«{{ m.content }}" + _CALLS
    + "<|end|>»<|user|>\n{% else %}{{ m.content }}<|end|>{{ '<|user|>' if m.role == 'system' else '<|bot|>' }}"
    "{{ '\\n' }}{% endif %}{% endfor %}",
}  # fmt: skip

# Gemma 4: the tools' output stands within the turn that called them.
OUTPUT_WITHIN_TURN = (
    "{% for m in messages %}{% if m.role != 'tool' %}<|start|>{{ m.role }}\n{{ m.content }}"
    "{% if not loop.last and loop.nextitem.role == 'tool' %}{{ loop.nextitem.content }}{% endif %}<|end|>"
    "{% endif %}{% endfor %}" + _ASK
)


def with_tags(template):
    return template.replace("«", "{% generation %}").replace("»", "{% endgeneration %}")


def without_tags(template):
    return template.replace("«", "{% if true %}").replace("»", "{% endif %}")
