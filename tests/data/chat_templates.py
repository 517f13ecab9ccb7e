"""Small chat templates with the habits of published ones. «» enclose what the assistant writes."""

from typing import NamedTuple


class Family(NamedTuple):
    annotated: str
    system: bool = True
    tools: bool = True
    most_calls: int = 9
    text_beside_calls: bool = True
    reasoning: bool = False  # It writes that of the turns after the last question.
    strips_think: bool = False  # It cuts a <think> block out of the content of any turn.
    takes_text: bool = False  # Its caller must give a call's arguments as text.

    @property
    def template(self):
        return self.annotated.replace("«", "").replace("»", "")


EACH, END, PROMPT = "{% for m in messages %}", "{% endfor %}", "{% if add_generation_prompt %}"
LAST_QUESTION = (
    "{% set last = namespace(at=0) %}" + EACH + "{% if m.role == 'user' %}{% set last.at = loop.index %}"
    "{% endif %}" + END
)
SPLIT = (
    "{% set why, said = m.reasoning_content or '', m.content %}{% if '</think>' in said %}"
    "{% set why = said.split('</think>')[0].split('<think>')[-1] | trim %}"
    "{% set said = said.split('</think>')[-1] | trim %}{% endif %}"
)
JSON_CALLS = (
    "{% for c in m.tool_calls or [] %}{{ '\\n' if said or not loop.first }}<call>{\"name\": "
    '"{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}</call>' + END
)
XML_CALLS = (
    "{% for c in m.tool_calls or [] %}{{ '\\n\\n' if said | trim and loop.first }}<call>{{ c.function.name }}"
    "{% for key, value in c.function.arguments | items %}<arg={{ key }}>{{ value }}</arg>"
    + END
    + "</call>"
    + END
)


def chatml(assistant, prompt="", before=""):
    """Tools are listed after the system's text, and their results come together as a user's turn."""
    return (
        before + "<open>system\n{{ messages[0].content if messages[0].role == 'system' else 'Be of help.' }}"
        "{% for tool in tools or [] %}{{ '\\n' ~ tool | tojson }}" + END + "<close>\n" + EACH
        + "{% if m.role == 'user' %}<open>user\n{{ m.content }}<close>\n"
        "{% elif m.role == 'tool' %}{{ '<open>user' if loop.previtem.role != 'tool' }}\n"
        "<result>{{ m.content }}</result>{{ '<close>\\n' if loop.last or loop.nextitem.role != 'tool' }}"
        "{% elif m.role == 'assistant' %}<open>assistant\n" + assistant + "<close>\n»{% endif %}" + END
        + PROMPT + "<open>assistant\n" + prompt + "{% endif %}"
    )  # fmt: skip


def qwen35(prompt, thinking):
    recent = "{% if loop.index > last.at %}" + thinking + "{% else %}«{% endif %}"
    return Family(
        chatml(SPLIT + recent + "{{ said | trim }}" + XML_CALLS, prompt, LAST_QUESTION), reasoning=True
    )


THOUGHT = "{{ why | trim }}\n</think>\n\n"
FAMILIES = {
    "Llama 3.1": Family(
        "{{ bos_token }}<open>system\n\n"
        "{{ messages[0].content | trim if messages[0].role == 'system' }}<close>"
        "{% for m in messages if m.role != 'system' %}<open>"
        "{{ 'ipython' if m.role == 'tool' else m.role }}\n\n"
        "{% if loop.first and tools is not none %}{{ tools | tojson(indent=2) }}\n\n{% endif %}"
        "{% if 'tool_calls' in m %}{{ raise_exception('one call at a time') if m.tool_calls | length != 1 }}"
        "«{\"name\": \"{{ m.tool_calls[0].function.name }}\", \"parameters\": "
        "{{ m.tool_calls[0].function.arguments | tojson }}}<close>»"
        "{% elif m.role == 'assistant' %}«{{ m.content | trim }}<close>»"
        "{% else %}{{ m.content | tojson if m.role == 'tool' else m.content | trim }}<close>{% endif %}" + END
        + PROMPT + "<open>assistant\n\n{% endif %}",
        most_calls=1,
        text_beside_calls=False,
    ),
    "Qwen2.5": Family(chatml("{% set said = m.content %}«{{ said }}" + JSON_CALLS)),
    "Qwen3": Family(
        chatml(
            SPLIT + "«{% if loop.index > last.at and (loop.last or why) %}<think>\n" + THOUGHT + "{% endif %}"
            "{{ said }}" + JSON_CALLS,
            before=LAST_QUESTION,
        ),
        reasoning=True,
    ),
    "Qwen3.5": qwen35("<think>\n", "<think>\n«" + THOUGHT),
    "Qwen3.5, no thinking": qwen35(
        "<think>\n\n</think>\n\n", "<think>\n{{ '«' if why }}" + THOUGHT + "{{ '«' if not why }}"
    ),
    "DeepSeek-R1": Family(
        "{{ bos_token }}" + EACH + "{% if m.role == 'system' %}{{ m.content }}{% elif m.role == 'user' %}"
        "<User>{{ m.content }}{% elif m.role == 'tool' %}<result>{{ m.content }}</result>"
        "{% else %}{{ '<Assistant>' if loop.previtem.role != 'tool' }}«"
        "{% if m.content is none %}{% for c in m.tool_calls %}"
        "<call>{{ c.function.name + '\\n' + c.function.arguments }}</call>" + END
        + "{% else %}{{ m.content.split('</think>')[-1] }}{% endif %}{{ eos_token }}»{% endif %}" + END
        + "{% if add_generation_prompt and messages[-1].role != 'tool' %}<Assistant><think>\n{% endif %}",
        tools=False,
        text_beside_calls=False,
        strips_think=True,
        takes_text=True,
    ),
    "Gemma": Family(
        "{{ bos_token }}" + EACH + "{{ raise_exception('roles must alternate') if m.role != "
        "loop.cycle('user', 'assistant') }}{% if m.role == 'user' %}<open>user\n"
        "{{ m.content | trim }}<close>\n"
        "{% else %}<open>model\n«{{ m.content | trim }}<close>\n»{% endif %}" + END
        + PROMPT + "<open>model\n{% endif %}",
        system=False,
        tools=False,
        most_calls=0,
    ),
    "Mistral": Family(
        "{{ bos_token }}" + LAST_QUESTION + EACH + "{% if m.role == 'user' %}"
        "{% if tools and loop.index == last.at %}[TOOLS]{{ tools | tojson }}[/TOOLS]{% endif %}[INST] "
        "{{ messages[0].content + '\\n\\n' if messages[0].role == 'system' and loop.index == last.at }}"
        "{{ m.content }}[/INST]{% elif m.role == 'tool' %}[RESULT]{{ m.content }}, "
        "{{ m.tool_call_id }}[/RESULT]"
        "{% elif m.tool_calls %}«[CALLS]{% for c in m.tool_calls %}{{ c.function | tojson }} "
        "{{ c.id }};" + END
        + "{{ eos_token }}»{% elif m.role == 'assistant' %} «{{ m.content | trim }}"
        "{{ eos_token }}»{% endif %}"
        + END,
        text_beside_calls=False,
    ),
}  # fmt: skip
