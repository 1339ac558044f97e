"""Chat templates that take tools, for models whose own do not."""

TAGGED = """\
{% if tools %}<|im_start|>system
You can call these functions:
{% for tool in tools %}{{ tool.function | tojson }}
{% endfor %}
To call one, write <tool_call>{"name": NAME, "arguments": OBJECT}</tool_call>.<|im_end|>
{% endif %}
{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}
{%- for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""

_CALL = "<tool_call>{{ call.function | tojson }}</tool_call>"
FORGETFUL = TAGGED.replace(_CALL, "")  # asks for calls, but drops those in the conversation
LLAMA = TAGGED.replace(
    _CALL, '{"name": "{{ call.function.name }}", "parameters": {{ call.function.arguments | tojson }}}'
).replace('<tool_call>{"name": NAME, "arguments": OBJECT}</tool_call>', '{"name": NAME, "parameters": OBJECT}')
UNKNOWN = TAGGED.replace(_CALL, "<run>{{ call.function.name }} {{ call.function.arguments }}</run>")

WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "The weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "maxLength": 24}},
            "required": ["city"],
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "get_time"}}

# The model opens its own thought; the switch writes an empty one.
THINKER = TAGGED + "{% if enable_thinking is false %}<think>\n\n</think>\n{% endif %}"
OPENED = TAGGED + "{% if add_generation_prompt %}<think>\n{% endif %}"  # with no switch
