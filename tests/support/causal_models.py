"""Small Hugging Face language models, and how two of them are compared."""

import contextlib
import io

import pytest
import torch
from linear_oracle import distance

transformers = pytest.importorskip("transformers")

CLASSES = 101
SIZES = {
    "vocab_size": CLASSES,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.5,  # for logits that reach a cap
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
FAMILIES = {
    "llama": {},
    "qwen3": {"tie_word_embeddings": True},
    "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "mixtral": {"output_router_logits": True, "router_aux_loss_coef": 0.5},
    "gemma2": {"final_logit_softcapping": 3.0},
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 6.0},
    "phi": {},  # its head has a bias
}


def build(family="llama", device="cpu", **more):
    config = transformers.AutoConfig.for_model(
        family, **{**SIZES, **FAMILIES.get(family, {}), **more}
    )
    return transformers.AutoModelForCausalLM.from_config(config).to(device).train()


def batch(device="cpu"):
    ids = torch.randint(3, CLASSES, (2, 9), generator=torch.Generator().manual_seed(1)).to(device)
    return {"input_ids": ids, "labels": ids.masked_fill(ids % 4 == 0, -100)}


def step(model, **inputs):
    model.zero_grad()
    output = model(**inputs)
    output.loss.backward()
    return output, [each.grad for each in model.parameters() if each.grad is not None]


def assert_trains_alike(stock, patched, tolerance=1e-5, **inputs):
    (theirs, wanted), (ours, gradients) = step(stock, **inputs), step(patched, **inputs)
    assert ours.logits is None and ours.loss.dtype == theirs.loss.dtype
    torch.testing.assert_close(ours.loss, theirs.loss, rtol=tolerance / 5, atol=0)
    flat = [torch.cat([each.flatten() for each in tensors]) for tensors in (gradients, wanted)]
    assert distance(*flat) < tolerance * flat[1].norm()


def traces_of(model):
    return (
        set(vars(model)),
        len(model.lm_head._forward_pre_hooks),
        len(model.lm_head._forward_hooks),
    )


def with_lora(model, *targets):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(
        model, peft.LoraConfig(target_modules=list(targets), task_type="CAUSAL_LM")
    )


def pickled(value):
    torch.save(value, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@contextlib.contextmanager
def accelerating():
    """An Accelerator for bf16. Its state is the whole process's, so it is dropped afterwards."""
    accelerate = pytest.importorskip("accelerate")
    forget = accelerate.state.AcceleratorState._reset_state
    forget(reset_partial_state=True)
    try:
        yield accelerate.Accelerator(mixed_precision="bf16", cpu=True)
    finally:
        forget(reset_partial_state=True)
