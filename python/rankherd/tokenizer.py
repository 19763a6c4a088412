"""A model's own tokenizer and chat template, with the results that transformers gives."""

import json
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox
import tokenizers

from rankherd.channel import InputError

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def _read_object(path: Path) -> dict[str, Any]:
    """The JSON object in an optional file."""
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path}: {error}") from error
    if not isinstance(value, dict):
        raise InputError(f"{path}: this is not a JSON object")
    return value


class _GenerationTag(jinja2.ext.Extension):
    """Accepts {% generation %}, which marks the assistant's turns and adds no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_from_template(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _compile_template(source: str) -> jinja2.Template:
    # A template comes with a downloaded model, so it runs in the sandbox.
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json  # Jinja's own escapes HTML.
    return environment.from_string(
        source,
        globals={
            "raise_exception": _raise_from_template,
            "strftime_now": lambda pattern: datetime.now().strftime(pattern),
        },
    )


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        path = folder / "tokenizer.json"
        if not path.exists():
            raise InputError(
                f"{folder} has no tokenizer.json; transformers writes one with "
                "AutoTokenizer.from_pretrained(folder).save_pretrained(folder)"
            )
        try:
            self._backend = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:
            raise InputError(f"{path}: {error}") from error
        # Whatever the file was saved with, lengths are the job's to limit.
        self._backend.no_truncation()
        self._backend.no_padding()

        self._settings = _read_object(folder / "special_tokens_map.json")
        self._settings.update(_read_object(folder / "tokenizer_config.json"))
        try:
            self._apply_settings()
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise InputError(
                f"{folder / 'tokenizer_config.json'}: an entry for a token is malformed: {error!r}"
            ) from error

    def _apply_settings(self) -> None:
        self._backend.encode_special_tokens = bool(self._settings.get("split_special_tokens"))
        added = self._settings.get("added_tokens_decoder", {})
        for token in (added[number] for number in sorted(added, key=int)):
            if self._backend.token_to_id(token["content"]) is None:
                flags = {flag: token[flag] for flag in _TOKEN_FLAGS if flag in token}
                self._backend.add_tokens([tokenizers.AddedToken(token["content"], **flags)])
        self._special_tokens = {
            key: token["content"] if isinstance(token, dict) else token
            for key, token in self._settings.items()
            if key.endswith("_token") and isinstance(token, str | dict)
        }

    @cached_property
    def template(self) -> jinja2.Template | None:
        path = self._folder / "chat_template.jinja"
        source: Any
        if path.exists():
            source = path.read_text(encoding="utf-8")
        else:
            of_processor = _read_object(self._folder / "chat_template.json").get("chat_template")
            own = self._settings.get("chat_template")
            # Beside a processor, the tokenizer's own may be one for text alone.
            has_processor = (self._folder / "preprocessor_config.json").exists()
            source = (of_processor or own) if has_processor else (own or of_processor)
        if isinstance(source, list):
            source = {entry["name"]: entry["template"] for entry in source}.get("default")
        try:
            return _compile_template(source) if source else None
        except jinja2.TemplateSyntaxError as error:
            raise InputError(
                f"{self._folder}: line {error.lineno} of the chat template: {error.message}"
            ) from error

    def render(self, messages: list[dict[str, Any]], variables: dict[str, Any]) -> str:
        """The conversation, up to where the assistant's answer begins."""
        assert self.template is not None
        defaults = {"tools": None, "documents": None, "add_generation_prompt": True}
        return self.template.render(
            {**self._special_tokens, **defaults, **variables, "messages": messages}
        )

    def size(self) -> int:
        return int(self._backend.get_vocab_size())

    def text_of(self, token: int) -> str:
        text: str | None = self._backend.id_to_token(token)
        if text is None:
            raise InputError(
                f"{self._folder}: config.json names token {token}, and the tokenizer lacks it"
            )
        return text

    def encode(self, text: str, templated: bool) -> list[int]:
        """A template writes its own special tokens; adding them again would double the BOS."""
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=not templated)
        return list(encoding.ids)

    def decode(self, sequences: list[list[int]]) -> list[str]:
        return list(self._backend.decode_batch(sequences, skip_special_tokens=True))

    def stop_tokens(self) -> list[int]:
        """Every token that the tokenizer or either config calls the end of a sequence."""
        found = [self._backend.token_to_id(self._special_tokens.get("eos_token", ""))]
        for name in ("generation_config.json", "config.json"):
            config = _read_object(self._folder / name)
            for section in (config, config.get("text_config")):
                ids = section.get("eos_token_id") if isinstance(section, dict) else None
                found += ids if isinstance(ids, list) else [ids]
        return sorted({token for token in found if isinstance(token, int)})
