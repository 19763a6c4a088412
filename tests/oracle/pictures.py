"""Images for tests, and what transformers' processors make of prompts that have them."""

import io
import random

import transformers
from PIL import Image


def draw_picture(seed, width, height, mode="RGB"):
    """Coarse noise, which stays distinct when it is scaled down."""
    coarse = (max(1, width // 3), max(1, height // 3))
    noise = Image.frombytes(
        "RGBA", coarse, random.Random(seed).randbytes(4 * coarse[0] * coarse[1])
    )
    return noise.resize((width, height), Image.Resampling.NEAREST).convert(mode)


def encoded(picture, kind="PNG", **options):
    buffer = io.BytesIO()
    picture.save(buffer, kind, **options)
    return buffer.getvalue()


def processor_of(folder):
    """The model's own, without the part for videos, which needs torchvision."""
    is_qwen2 = transformers.AutoConfig.from_pretrained(folder).model_type == "qwen2_5_vl"

    class ForImages(
        transformers.Qwen2_5_VLProcessor if is_qwen2 else transformers.Qwen3VLProcessor
    ):
        def check_argument_for_proper_class(self, *_):
            pass

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    images = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
    return ForImages(images, tokenizer, None, chat_template=tokenizer.chat_template)


def process(processor, parts, **limits):
    """The model's inputs for one message of a user, whose `parts` are texts and images."""
    content = [
        {"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in parts
    ]
    text = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    images = [part for part in parts if not isinstance(part, str)]
    return dict(processor(text=[text], images=images or None, return_tensors="pt", **limits))
