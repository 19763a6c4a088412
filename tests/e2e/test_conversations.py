"""A user's driver that holds conversations; see tests/support/conversation_driver.cc."""

import pytest
import torch
from product import BINARY, FIXTURES, full
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

JOB = [f"driver={BINARY.with_name('conversation-driver')}", "grpo.kl_coef=0"]


@pytest.mark.parametrize(
    "layout",
    [
        ["policy.parallel={dp: 2, zero: 3}", "rollout.parallel={dp: 2, zero: 3}"],
        ["placement=separate", "rollout.parallel={dp: 2, tp: 2}"],
        full(["policy.parallel={dp: 1}"]),
    ],
    ids=["zero_3", "separate", "one_rank"],
)
def test_turns_are_computed_once_and_only_sampled_tokens_are_trained_on(product, ragged, layout):
    said = product.run(*JOB, ragged, *layout, "steps=1", "log.gradients=true").stdout
    assert "OUT_OF_RANGE: the rollout refused a request" in said
    assert "do not fit into the KV cache" in said
    assert "CANCELLED" in said

    model = AutoModelForCausalLM.from_pretrained(FIXTURES / "llama", dtype=torch.float32)
    samples = product.samples()
    assert len(samples) == 4
    logprobs = []
    for sample in samples:
        tokens = torch.tensor(sample["prefix"] + sample["tokens"])
        mask = torch.tensor(sample["mask"])
        assert sample["computed"] < len(tokens)
        assert (~mask).sum() == 7 * 3
        table = model(tokens[None]).logits[0, len(sample["prefix"]) - 1 : -1].log_softmax(-1)
        logprobs.append(table[range(len(mask)), sample["tokens"]][mask])
        for name in ("rollout_logprobs", "logprobs"):
            assert torch.tensor(sample[name])[mask].allclose(logprobs[-1], atol=1e-4, rtol=0)
    (-torch.cat(logprobs).mean()).backward()
    found = load_file(product.out / "gradients/update-1/model.safetensors")
    for name, parameter in model.named_parameters():
        assert (found[name] - parameter.grad).norm() <= 1e-4 * parameter.grad.norm(), name


@pytest.mark.slow
def test_an_algorithms_state_comes_back_after_a_recovery_and_a_resume(product):
    job = [*JOB, "rollout.max_new_tokens=2"]
    product.run(*job, "recovery.max_restarts=1", "--inject=crash:driver/0@3")
    product.run(*job, "steps=4", "--resume")
    assert [step["conversations"] for step in product.metrics()] == [4, 8, 12, 16]
