"""This module defines the bodies of requests to OpenAI's API, with their limits.

Fields that are not listed are ignored, unless they would change the answer.
"""

import base64
import json
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    BaseModel,
    FailFast,
    Field,
    StrictInt,
    StringConstraints,
    field_validator,
    model_validator,
)

from rankherd._conversations.chat import Chat, Dialogue
from rankherd._conversations.draws import Refusal, Sampling
from rankherd._conversations.tool_calls import Message, check_arguments
from rankherd._conversations.transcript import Ask

MAX_SAMPLES = 1024
_MAX_STOP_BYTES = 1024
_MAX_IMAGES = 64
_MAX_MESSAGES = 16384
# Below this temperature the logits could overflow, and sampling is as good as greedy.
_LEAST_TEMPERATURE = 1e-4
# A request may have each of these fields only with a value that has no effect.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "repetition_penalty": (1,),
    "logit_bias": ({},),
    "response_format": ({"type": "text"},),
    "structured_outputs": (),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "stop_token_ids": ([],),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "prompt_logprobs": (),
    "use_beam_search": (False,),
    "truncate_prompt_tokens": (),
    "include_stop_str_in_output": (False,),
    "skip_special_tokens": (True,),
    "min_tokens": (0,),
    "best_of": (1,),
    "suffix": ("",),
    "functions": ([],),
    "modalities": (["text"],),
    "continue_final_message": (False,),
    "add_generation_prompt": (True,),
}

_Count = Annotated[int, Field(ge=0, lt=1 << 31)]
_TopCount = Annotated[int, Field(ge=0, le=20)]
_Share = Annotated[float, Field(ge=0, le=1)]
# A list is checked only up to its first error, since an error takes far more memory than an item.
_Item = TypeVar("_Item")
_List = Annotated[list[_Item], FailFast()]
_Tokens = _List[StrictInt]


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class Request(BaseModel):
    """A Request has the fields of both kinds of request. None stands for the default."""

    n: Annotated[int, Field(ge=1, le=128)] = 1
    max_tokens: _Count | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: _Share | None = None
    seed: int | None = None
    stop: Annotated[_List[str], Field(max_length=64)] | None = None
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    # These four are vLLM's.
    top_k: Annotated[int, Field(ge=-1, lt=1 << 31)] | None = None
    min_p: _Share | None = None
    ignore_eos: bool = False
    return_token_ids: bool = False

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        given = {name: value for name, value in fields.items() if value is not None}
        for name, harmless in _UNSUPPORTED.items():
            if name in given and given[name] not in harmless:
                raise Refusal(f"{name} is not supported", "unsupported_parameter", name)
        return given

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("stop")
    @classmethod
    def _check_stop(cls, stops: list[str]) -> list[str]:
        if any(len(stop.encode()) > _MAX_STOP_BYTES for stop in stops):
            raise ValueError(f"a stop string may have {_MAX_STOP_BYTES} bytes")
        return [stop for stop in stops if stop]

    def asks(self, chat: Chat, limit: int) -> list[Ask]:
        """Returns what the model is to continue. `limit` bounds the tokens of its images."""
        raise NotImplementedError

    def tools_to_read(self) -> list[Any]:
        """Returns the tools whose calls are read from the reply."""
        return []

    def token_limit(self) -> int | None:
        return self.max_tokens

    def top_count(self) -> int | None:
        """Returns how many likely tokens each log-prob comes with, or None for no log-probs."""
        raise NotImplementedError

    def sampling(self, defaults: Sampling) -> Sampling:
        own = {name: getattr(self, name) for name in ("temperature", "top_p", "top_k", "min_p")}
        sampling = defaults | {name: value for name, value in own.items() if value is not None}
        if sampling["temperature"] < _LEAST_TEMPERATURE or sampling["top_p"] == 0:
            sampling |= {"temperature": 1, "top_k": 1, "top_p": 1}
        if self.stop is not None:
            sampling["stop_strings"] = [base64.b64encode(s.encode()).decode() for s in self.stop]
        if self.ignore_eos:
            sampling["stop_tokens"] = []
        if (top := self.top_count()) is not None:
            sampling["top_logprobs"] = top
        if (limit := self.token_limit()) is not None:
            sampling["max_new_tokens"] = min(max(limit, 1), defaults["max_new_tokens"])
        return sampling | {"streams": self.stream}


class TextRequest(Request):
    prompt: str | _Tokens | _List[str] | _List[_Tokens]
    max_tokens: _Count = 16
    echo: bool = False
    logprobs: _TopCount | None = None

    def asks(self, chat: Chat, limit: int) -> list[Ask]:
        if self.max_tokens == 0 and not self.echo:
            raise Refusal("max_tokens must be at least 1, unless echo is set", param="max_tokens")
        prompts: Any = self.prompt
        is_one = isinstance(prompts, str) or not prompts or isinstance(prompts[0], int)
        return [prompts] if is_one else list(prompts)

    def top_count(self) -> int | None:
        return self.logprobs

    def sampling(self, defaults: Sampling) -> Sampling:
        scores_prompt = self.echo and self.logprobs is not None
        return super().sampling(defaults) | {"scores_prompt": scores_prompt}


class _TextPart(BaseModel):
    type: Literal["text"]
    text: str


class _ImageUrl(BaseModel):
    url: str


class _ImagePart(BaseModel):
    type: Literal["image_url"]
    image_url: _ImageUrl


class _Function(BaseModel):
    name: str
    arguments: dict[str, Any] = {}

    @field_validator("arguments", mode="before")
    @classmethod
    def _parse(cls, arguments: Any) -> Any:
        try:
            found = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
        except RecursionError as error:
            raise ValueError("the arguments are nested too deep") from error
        check_arguments(found)
        return found


class _ToolCall(BaseModel):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _Function


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | _List[Annotated[_TextPart | _ImagePart, Field(discriminator="type")]] | None = (
        None
    )
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: _List[_ToolCall] | None = None
    tool_call_id: str | None = None

    def for_template(self, chat: Chat, limit: int) -> Message:
        message = {k: v for k, v in self.model_dump(exclude_none=True).items() if v != []}
        role = "system" if self.role == "developer" else self.role
        return message | {
            "role": role,
            "content": chat.content_of(message.get("content", ""), limit),
        }


class _Named(BaseModel):
    name: Annotated[str, StringConstraints(min_length=1)]


class _NamedTool(BaseModel):
    type: Literal["function"]
    function: _Named


class ChatRequest(Request):
    messages: Annotated[_List[_Message], Field(min_length=1, max_length=_MAX_MESSAGES)]
    max_tokens: Annotated[_Count, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[_Count, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: _TopCount | None = None
    # The template gets each tool as it was sent, with its keys in their order.
    tools: Annotated[_List[dict[str, Any]], Field(max_length=1024)] = []
    tool_choice: Literal["auto", "none", "required"] | _NamedTool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}

    @field_validator("tools")
    @classmethod
    def _check_tools(cls, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        for tool in tools:
            _NamedTool.model_validate(tool)
        return tools

    def asks(self, chat: Chat, limit: int) -> list[Ask]:
        parts = [p for m in self.messages if isinstance(m.content, list) for p in m.content]
        if sum(isinstance(part, _ImagePart) for part in parts) > _MAX_IMAGES:
            raise Refusal(f"a request may have {_MAX_IMAGES} images", param="messages")
        messages = [message.for_template(chat, limit) for message in self.messages]
        return [Dialogue(messages, self.tools, self.chat_template_kwargs, self._opening(chat))]

    def _opening(self, chat: Chat) -> str:
        """Returns the text with which the reply must begin, so that it is a call."""
        if self.tools and chat.parser is None:
            raise Refusal("this model's chat template has no tool calls", param="tools")
        if self.tool_choice in ("auto", "none"):
            return ""
        name = None if isinstance(self.tool_choice, str) else self.tool_choice.function.name
        if not any(name in (None, tool["function"]["name"]) for tool in self.tools):
            raise Refusal("tool_choice asks for a tool that `tools` lacks", param="tool_choice")
        if chat.parser is None or (opening := chat.parser.opening(name)) is None:
            raise Refusal("for this model, tool_choice must be auto or none", param="tool_choice")
        return opening

    def tools_to_read(self) -> list[Any]:
        return [] if self.tool_choice == "none" else self.tools

    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def top_count(self) -> int | None:
        return (self.top_logprobs or 0) if self.logprobs or self.top_logprobs else None
