"""Writes tests/fixtures/agent: a tiny model that has learnt some scripted conversations by heart,
and in expected.json the tokens and masks that TRL's GRPOTrainer makes of them.

    unshare --net --map-root-user PEERS/bin/python tests/oracle/make_agent.py

PEERS is the environment of environments/peers.txt, with jmespath added. Each script has two
endings, which the model samples equally often. The templates are in the fixture's folder.
"""

import json
import os
import random
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from unittest import mock

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
sys.path.insert(0, str(Path(__file__).parents[1] / "e2e/agents"))

import tools
import torch
from datasets import Dataset
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast, Qwen2Config, Qwen2ForCausalLM
from transformers.utils import get_json_schema
from trl import GRPOConfig, GRPOTrainer, chat_template_utils

FOLDER = Path(__file__).parents[1] / "fixtures/agent"
KINDS = ("qwen2.5", "qwen3", "llama3")
SPECIAL = ["<|im_end|>", "<|im_start|>", "<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"]
MARKS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
TOOLS = [tools.multiply, tools.divide, tools.look_up]
# A turn is a list of calls, or the two endings. A text that starts with "~" is spelt with one token
# for each character, which is not how the tokenizer would encode it.
SCRIPTS = {
    "What is 3 times 4?": [[("multiply", {"a": 3, "b": 4})], ("It is 12.", "It is 13.")],
    "Go on to 60.": [
        [("multiply", {"a": 3, "b": 4})],
        [("multiply", {"a": 12, "b": 5})],
        ("It is 60.", "~It is sixty."),
    ],
    "Divide by zero.": [[("divide", {"a": 1, "b": 0})], ("I cannot.", "It is 0.")],
    "Look up both.": [[("look_up", {"key": "a"}), ("look_up", {"key": "b"})], ("Both é.", "None.")],
    "Use a hammer.": [[("hammer", {})], ("No hammer.", "Done.")],
    "Mumble.": [('<tool_call>\n{"name": </tool_call>', '{"name": "multiply", "par')],
    "Wait thrice.": [[("wait", {})]] * 3 + [("Done.", "Rested.")],
    "Count. Go.": [[("add", {})], [("add", {})], ("Done.", "Counted.")],
}
# These are two questions and their replies, with no tools.
SMALL_TALK = [("Hello.", ("~Hello, multiply.", "~Hi, function.")), ("Bye.", ("Goodbye.", "Later."))]
STEPS = 2500


def template_of(kind):
    return (FOLDER / f"templates/{kind}.jinja").read_text()


def texts_of(kind, script, ending):
    """Returns the text of each reply. Llama 3's kind of template has one call in a turn."""
    texts = []
    for turn in script:
        if isinstance(turn, tuple):
            texts.append(turn[ending])
        elif kind == "llama3":
            texts += [json.dumps({"name": name, "parameters": own}) for name, own in turn]
        else:
            calls = (json.dumps({"name": name, "arguments": own}) for name, own in turn)
            texts.append("\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls))
    return texts


def spell(tokenizer, kind, text):
    pieces = list(text[1:]) if text.startswith("~") else [text]
    thought = ["<think>\nHm.\n</think>\n\n"] if kind == "qwen3" else []
    end = "<|eot_id|>" if kind == "llama3" else "<|im_end|>"
    return [token for piece in [*thought, *pieces, end] for token in tokenizer.encode(piece)]


def make_tokenizer():
    schemas = [json.dumps(get_json_schema(t)) for t in [*TOOLS, tools.wait, tools.Counter.add]]
    replies = [t for k in KINDS for s in SCRIPTS.values() for t in texts_of(k, s, 0)]
    words = ["system", "user", "assistant", "thinker", "ipython", "Be", "brief."]
    words += ["<tool_response>", "Hello", "error", "Tool"]
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=440, initial_alphabet=alphabet, special_tokens=SPECIAL)
    backend.train_from_iterator([*schemas, *replies, *SCRIPTS, *words * 9], trainer)
    backend.add_tokens(MARKS)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=SPECIAL[0], pad_token=SPECIAL[0]
    )


def play_in_trl(model, kind, question, ending):
    """Returns TRL's episode for replies that follow the script."""
    tokenizer = PreTrainedTokenizerFast.from_pretrained(FOLDER, chat_template=template_of(kind))
    is_llama = kind == "llama3"
    tokenizer.eos_token = "<|eot_id|>" if is_llama else "<|im_end|>"
    tokenizer.response_schema = getattr(
        chat_template_utils, "llama3_schema" if is_llama else "qwen3_schema"
    )
    replies = iter(spell(tokenizer, kind, t) for t in texts_of(kind, SCRIPTS[question], ending))
    counts, prompt = question.startswith("Count"), question.removesuffix(" Go.")
    offered = [tools.wait] if question.startswith("Wait") else TOOLS
    seen = {}

    def reward(completions, completion_ids, **_):
        seen.update(completion=completions[0])
        return [0.0] * len(completions)

    def generate(prompt_ids, *_, **__):
        return [next(replies)] * len(prompt_ids), None, None

    # TRL replaces Qwen3's template by one that does not rewrite the history, and so does this.
    steady = "{%- set keeps_thoughts = true %}" + template_of(kind)
    row = {"prompt": [{"role": "user", "content": prompt}], "start": 0}
    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch("trl.trainer.grpo_trainer.get_training_chat_template", return_value=steady),
        mock.patch("time.sleep"),
    ):
        trainer = GRPOTrainer(
            model,
            reward,
            GRPOConfig(
                scratch,
                num_generations=2,
                per_device_train_batch_size=2,
                use_cpu=True,
                bf16=False,
                report_to=[],
                gradient_checkpointing=False,
            ),
            Dataset.from_list([row] * 2),
            processing_class=tokenizer,
            **({"environment_factory": tools.Counter} if counts else {"tools": offered}),
        )
        trainer._generate_single_turn = lambda *a, **k: [
            list(map(list, own)) if own else own for own in generate(*a, **k)
        ]
        batch = trainer._generate_and_score_completions([dict(row), dict(row)])
    return {
        "kind": kind,
        "question": prompt,
        "prompt_ids": batch["prompt_ids"][0].tolist(),
        "response_ids": batch["completion_ids"][0].tolist(),
        "response_mask": batch["tool_mask"][0].tolist(),
        "completion": seen["completion"],
    }


def small_talk(tokenizer, kind):
    """Returns a random conversation's tokens, and the mask of its last reply."""
    messages = []
    for question, replies in SMALL_TALK[: random.randint(1, 2)]:
        messages.append({"role": "user", "content": question})
        prompt = tokenizer.apply_chat_template(
            messages, chat_template=template_of(kind), add_generation_prompt=True, tokenize=False
        )
        tokens, reply = tokenizer.encode(prompt), random.choice(replies)
        # The history may have the earlier reply as it was sampled, or as the tokenizer encodes it.
        if len(messages) > 1 and kind != "qwen3" and random.random() < 0.5:
            before, earlier, after = prompt.partition(messages[1]["content"])
            tokens = [t for piece in [before, *earlier, after] for t in tokenizer.encode(piece)]
        messages.append({"role": "assistant", "content": reply.removeprefix("~")})
    sampled = spell(tokenizer, kind, reply)
    return tokens + sampled, [0] * len(tokens) + [1] * len(sampled)


def with_other_system_text(tokenizer, episode):
    """Returns the episode's tokens and mask. Clients describe the same tools in other words."""
    prompt = episode["prompt_ids"]
    end = next(
        i for i, t in enumerate(prompt) if t in tokenizer.convert_tokens_to_ids(SPECIAL[:3:2])
    )
    if random.random() < 0.7:
        own = prompt[4:end]
        noise = [
            random.choice(own) if random.random() < 0.8 else random.randrange(5, 440)
            for _ in range(random.randrange(260))
        ]
        prompt = prompt[:3] + noise + prompt[end:]
    return prompt + episode["response_ids"], [0] * len(prompt) + episode["response_mask"]


def train(model, tokenizer, episodes):
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.01)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 6e-3, total_steps=STEPS, pct_start=0.1
    )
    for step in range(STEPS):
        rows = [with_other_system_text(tokenizer, one) for one in random.sample(episodes, 10)]
        rows += [small_talk(tokenizer, random.choice(KINDS)) for _ in range(2)]
        tokens, mask = (
            torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, own)), batch_first=True)
            for own in zip(*rows, strict=True)
        )
        loss = model(tokens, labels=tokens.masked_fill(mask == 0, -100)).loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
        if step % 250 == 0 or step == STEPS - 1:
            print(f"step {step}: loss {loss.item():.4f}", flush=True)


def main():
    random.seed(0)
    torch.manual_seed(0)
    tokenizer = make_tokenizer()
    tokenizer.chat_template = template_of(KINDS[0])
    tokenizer.save_pretrained(FOLDER)
    sizes = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 2048}
    config = Qwen2Config(
        vocab_size=len(tokenizer), tie_word_embeddings=True, eos_token_id=[0, 2], **sizes, **heads
    )
    model = Qwen2ForCausalLM(config)
    model.save_pretrained(FOLDER)
    episodes = [
        play_in_trl(str(FOLDER), kind, question, ending)
        for kind in KINDS
        for question in SCRIPTS
        for ending in (0, 1)
    ]
    train(model, tokenizer, episodes)
    model.save_pretrained(FOLDER)
    expected = {"trl": version("trl"), "episodes": episodes}
    (FOLDER / "expected.json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
