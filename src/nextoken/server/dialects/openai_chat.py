"""OpenAI's Chat Completions API."""

from functools import partial

from nextoken.chat.reply import Part, Thought
from nextoken.errors import OptionError
from nextoken.server.conversation import Conversation
from nextoken.server.dialects.fields import limit, thinks
from nextoken.server.dialects.openai import OpenAI, entry
from nextoken.server.dialects.openai_fields import ChatFields
from nextoken.server.endpoint import Json
from nextoken.server.events import Event, Finish, Start
from nextoken.server.logprobs import Score
from nextoken.text import Tokenizer


class ChatCompletions(OpenAI):
    route = "/v1/chat/completions"
    id_prefix, body_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def read(self, body: Json) -> Conversation:
        fields = ChatFields.check(body)
        if fields.top_logprobs and not fields.logprobs:
            raise OptionError("top_logprobs needs logprobs to be true.", "top_logprobs")
        limits = {fields.max_tokens, fields.max_completion_tokens} - {None}
        if len(limits) > 1:
            raise OptionError("max_tokens and max_completion_tokens differ. Give one of them.", "max_tokens")
        if fields.add_generation_prompt == fields.continue_final_message:
            message = "add_generation_prompt must be the opposite of continue_final_message. Leave it out."
            raise OptionError(message, "add_generation_prompt")
        return self._conversation(
            fields,
            messages=fields.messages,
            tools=fields.tools,
            tool_choice=fields.tool_choice,
            parallel_tool_calls=fields.parallel_tool_calls,
            template_arguments=fields.chat_template_kwargs,
            thinking=thinks(fields.reasoning_effort),
            continue_final_message=fields.continue_final_message,
            max_tokens=limit(limits.pop()) if limits else None,
            logprobs=fields.top_logprobs if fields.logprobs else None,
        )

    def _entry(self, index: int, event: Event, tokenizer: Tokenizer) -> Json:
        if isinstance(event, Start):
            return entry(index, "delta", {"role": "assistant", "content": ""})
        if isinstance(event, Finish):
            return entry(index, "delta", {}, finish=event.reason)
        content = [partial(_scored_token, scored, tokenizer) for scored in event.scores]
        return entry(index, "delta", _delta(event.part), {"content": content, "refusal": None} if content else None)

    def _joined(self, index: int, entries: list[Json]) -> Json:
        text = "".join(one["delta"].get("content", "") for one in entries)
        calls: list[Json] = []
        for part in (part for one in entries for part in one["delta"].get("tool_calls", ())):
            if "id" in part:
                calls.append({key: value for key, value in part.items() if key != "index"})
            else:
                calls[-1]["function"]["arguments"] += part["function"]["arguments"]
        message: Json = {"role": "assistant", "content": text, "refusal": None}
        if thought := "".join(one["delta"].get("reasoning_content", "") for one in entries):
            message["reasoning_content"] = thought
        if calls:
            message |= {"content": text or None, "tool_calls": calls}
        content = [item for one in entries if one["logprobs"] for item in one["logprobs"]["content"]]
        logprobs = None if self.conversation.logprobs is None else {"content": content, "refusal": None}
        return entry(index, "message", message, logprobs, entries[-1]["finish_reason"])


def _delta(part: Part) -> Json:
    if isinstance(part, str):
        return {"content": part} if part else {}
    if isinstance(part, Thought):
        return {"reasoning_content": part.text}
    if part.name is None:
        return {"tool_calls": [{"index": part.number, "function": {"arguments": part.arguments}}]}
    function = {"name": part.name, "arguments": part.arguments}
    return {"tool_calls": [{"index": part.number, "id": part.id, "type": "function", "function": function}]}


def _scored_token(scored: Score, tokenizer: Tokenizer) -> Json:
    def spelled(token: int, logprob: float | None) -> Json:
        return {"token": tokenizer.token_text(token), "logprob": logprob, "bytes": list(tokenizer.token_bytes(token))}

    return spelled(scored.token, scored.logprob) | {"top_logprobs": [spelled(*pair) for pair in scored.top]}
