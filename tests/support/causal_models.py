"""Small Hugging Face language models, and how two of them are compared."""

import contextlib
import io
import warnings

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


SEQUENCES = {  # sizes, under the names that encoder-decoders give them
    "vocab_size": CLASSES,
    "d_model": 32,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
    **{f"{half}_layers": 1 for half in ("encoder", "decoder")},
    **{f"{half}_attention_heads": 2 for half in ("encoder", "decoder")},
    **{f"{half}_ffn_dim": 48 for half in ("encoder", "decoder")},
}
OTHER_KINDS = {
    "t5": ("Seq2SeqLM", {**SEQUENCES, "d_ff": 48, "num_layers": 1, "num_heads": 2, "d_kv": 16}),
    "bart": ("Seq2SeqLM", {**SEQUENCES, "init_std": 0.3}),
    "whisper": ("SpeechSeq2Seq", {**SEQUENCES, "num_mel_bins": 4, "max_source_positions": 6}),
    "bert": ("MaskedLM", SIZES),
    "modernbert": ("MaskedLM", {**SIZES, "cls_token_id": 1, "sep_token_id": 2}),
}


def build_other(family, device="cpu", **more):
    """An encoder-decoder or a masked model, with a batch for it."""
    kind, sizes = OTHER_KINDS[family]
    config = transformers.AutoConfig.for_model(family, **sizes, **more)
    model = getattr(transformers, f"AutoModelFor{kind}").from_config(config).to(device).train()
    for name, each in model.state_dict().items():
        if name.endswith("bias") and each.shape[-1] == CLASSES:
            each.normal_()
    inputs = batch(device)
    if model.main_input_name == "input_features":
        inputs = {"input_features": torch.randn(2, 4, 12).to(device), "labels": inputs["labels"]}
    return model, inputs


def batch(device="cpu"):
    ids = torch.randint(3, CLASSES, (2, 9), generator=torch.Generator().manual_seed(1)).to(device)
    return {"input_ids": ids, "labels": ids.masked_fill(ids % 4 == 0, -100)}


def step(model, **inputs):
    model.zero_grad()
    torch.manual_seed(0)  # the same dropout
    output = model(**inputs)
    (output.loss * 0.7).backward()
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
        sum(len(each._forward_pre_hooks) for each in model.modules()),
        sum(len(each._forward_hooks) for each in model.modules()),
    )


def with_lora(model, *targets, **more):
    """The same adapter for every call, which does not start at zero."""
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=list(targets), task_type="CAUSAL_LM", **more)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(embedding|tie)", UserWarning)
        model = peft.get_peft_model(model, config)
    for each in model.parameters():
        if each.requires_grad:
            each.detach().add_(0.1 * torch.randn(each.shape).to(each))
    return model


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
