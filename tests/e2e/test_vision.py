"""Jobs with images, against transformers' processors and models."""

import base64
import json
import shutil
import struct

import pytest
import torch
from outcomes import outcome, undisturbed
from product import DEVICES, FIXTURES, Cluster, full, read_lines, wait_for
from replay import assert_replays, load_model
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForImageTextToText

pictures = pytest.importorskip("pictures", reason="needs Pillow")
pyarrow = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")
draw_picture, encoded = pictures.draw_picture, pictures.encoded

SHORT = ["rollout.max_new_tokens=4", "grpo.samples_per_prompt=3", "log.gradients=true"]
LENGTH_REWARD = """
def score(solution_str, extra_info):
    assert len(str(extra_info)) < 300, "the pixels came along"
    return sum(map(ord, solution_str)) % 7
"""
# Too large, too small, of no whole count of tokens, and in other modes.
PROMPTS = [
    [draw_picture(0, 90, 61), "What is the sum?"],
    ["Count all"],
    ["Is", draw_picture(1, 5, 7, "L"), "in", draw_picture(2, 37, 20, "RGBA"), "?"],
    [draw_picture(3, 12, 100, "P"), "What is"],
    ["the sum"],
    ["of", draw_picture(4, 40, 40)],
]


def images_in(parts):
    return [part for part in parts if not isinstance(part, str)]


def as_verl_saves_them(product, prompts=PROMPTS):
    rows = [
        {
            "prompt": [
                {
                    "role": "user",
                    "content": "".join(p if isinstance(p, str) else "<image>" for p in parts),
                }
            ],
            "images": [{"bytes": encoded(image), "path": None} for image in images_in(parts)],
        }
        for parts in prompts
    ]
    parquet.write_table(pyarrow.Table.from_pylist(rows), product.folder / "verl.parquet")
    return [f"data.train={product.folder / 'verl.parquet'}", product.python_reward(LENGTH_REWARD)]


def processed(model, prompts=PROMPTS, **limits):
    processor = pictures.processor_of(FIXTURES / model)
    return [pictures.process(processor, parts, **limits) for parts in prompts]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("qwen2_5_vl", ["policy.parallel={cp: 2, tp: 2, sp: true}", "rollout.parallel.tp=2"]),
        full("qwen3_vl", ["policy.parallel={dp: 2, zero: 3}", "policy.freeze_vision=true"]),
    ],
)
def test_it_trains_as_in_transformers_where_its_export_loads(product, device, model, settings):
    job = [f"model={FIXTURES / model}", f"device={device}", *as_verl_saves_them(product)]
    product.run(*job, *SHORT, *settings, "steps=2", "--share-gpus")
    result = assert_replays(product.out, steps=2, processed=processed(model))
    assert result.first_gradient_error < 1e-4
    trained = load_model(product.out / "model").state_dict()
    errors = [(trained[k] - v).flatten() for k, v in result.policy.state_dict().items()]
    assert torch.cat(errors).abs().mean() < 1e-6
    assert pictures.processor_of(product.out / "model").image_processor.patch_size == 4


@pytest.mark.slow
def test_images_may_be_given_in_the_ways_that_people_save_them(product):
    picture = draw_picture(0, 50, 30)
    (product.folder / "data/pictures").mkdir(parents=True)
    path = product.write("data/pictures/a b.png", encoded(picture))
    on_its_side = picture.rotate(90, expand=True)
    (exif := on_its_side.getexif())[0x0112] = 6
    product.write("data/turned.webp", encoded(on_its_side, "WEBP", lossless=True, exif=exif))
    sideways = encoded(on_its_side.convert("RGBA"), "TIFF", exif=exif)
    product.write("data/turned.tiff", sideways)
    product.write("data/odd.png", encoded(picture, exif=b"Exif\0\0 is not this"))
    url = "data:image/png;base64," + base64.b64encode(encoded(picture)).decode()
    text = {"type": "text", "text": "What is"}
    rows = [
        {"prompt": "What is", "image": "pictures/a b.png"},
        {"prompt": "What is", "Image": "turned.webp"},
        {"prompt": "What is", "image": "turned.tiff"},
        {"prompt": [{"role": "user", "content": "What is"}], "images": [{"path": str(path)}]},
        {"prompt": "What is", "images": "['pictures/a b.png']"},  # As in a CSV file.
        {"prompt": "What is", "image": "odd.png"},
        {"prompt": "What is", "images": "[]", "image": "odd.png"},
        {"prompt": "<image>What is", "images": [{"image": f"file://{path}"}]},
        {"prompt": [{"role": "user", "content": [{"type": "image"}, text]}], "image": url},
        {
            "prompt": [
                {
                    "role": "user",
                    "content": [{"type": "image_url", "image_url": {"url": url}}, text],
                }
            ]
        },
    ]
    data = product.write_rows("data/rows.jsonl", rows)
    job = [f"model={FIXTURES / 'qwen3_vl'}", f"data.train={data}", "data.prompts_per_step=10"]
    product.run(
        *job, *SHORT, "steps=1", "data.max_pixels=700", product.python_reward(LENGTH_REWARD)
    )
    expected = processed("qwen3_vl", [[picture, "What is"]], min_pixels=128, max_pixels=700)
    assert expected[0]["image_grid_thw"].tolist() == [[1, 4, 8]]
    assert_replays(product.out, steps=1, processed=expected * len(rows))


def test_a_photo_is_turned_upright_though_another_tag_is_malformed():
    from rankherd._data.images import RowImage, Vision

    orientation = struct.pack("<HHIHH", 0x0112, 3, 1, 6, 0)
    unit_as_text = struct.pack("<HHI4s", 0x0128, 2, 3, b"in")
    exif = b"Exif\0\0II*\0\x08\0\0\0\x02\0" + orientation + unit_as_text + bytes(4)
    photo = encoded(draw_picture(0, 64, 16), "JPEG", exif=exif)
    image = RowImage("a photo", photo, Vision(8, 256, 4096, 0, 0, 0))
    assert image.decode()[0] == (8, 2)


@pytest.mark.parametrize(
    ("cell", "images", "for_rewards"),
    [
        (
            "['a.png' 'b c.png'\n 'd.png']",
            ["a.png", "b c.png", "d.png"],
            ["a.png", "b c.png", "d.png"],
        ),
        ("""['a' "it's" 'b" "c']""", ["a", "it's", 'b" "c'], ["a", "it's", 'b" "c']),
        ("[{'path': 'a'} {'path': 'a'}]", 2 * [{"path": "a"}], 2 * [{"path": "a"}]),
        ("['data:image/png;base64,AAAA']", ["data:image/png;base64,AAAA"], [None]),
        (
            "{'bytes': b'x', 'path': 'a'}",
            [{"bytes": b"x", "path": "a"}],
            {"bytes": None, "path": "a"},
        ),
    ],
)
def test_a_csv_cell_may_hold_images_whose_pixels_no_reward_gets(cell, images, for_rewards):
    from rankherd._data.columns import Columns
    from rankherd._data.text_files import Row

    keys = {"prompt_key": "prompt", "answer_key": "answer", "image_key": "images"}
    columns = Columns(keys, "none", reads_images=True)
    row = Row({"prompt": "a", "images": cell}, "rows.csv", 1, 0)
    assert columns.images(row) == images
    assert json.loads(columns.context(row, row.fields, None))["columns"]["images"] == for_rewards


def test_an_images_own_limits_count_within_those_of_the_job():
    from rankherd._data.images import RowImage, Vision

    def grid(**limits):
        source = {"bytes": encoded(draw_picture(0, 32, 32)), **limits}
        return RowImage("a picture", source, Vision(8, 256, 4096, 0, 0, 0)).grid()

    assert grid(min_pixels=None) == (4, 4)
    assert (grid(max_pixels=600), grid(max_pixels=1)) == ((3, 3), (2, 2))
    assert (grid(min_pixels=1500), grid(min_pixels=10**9)) == ((5, 5), (8, 8))


@pytest.mark.parametrize(
    ("model", "rows", "warning"),
    [
        ("qwen3_vl", [{"prompt": "a", "picture": "a.png"}], "no row has an image in 'images'"),
        ("qwen3_vl", [{"prompt": "a", "image": "a.png"}, {"prompt": "<image>"}], ":2 has no image"),
        (
            "qwen3",
            [{"prompt": "a", "image": "a.png"}, {"prompt": "b"}],
            "reads only text, and not the column",
        ),
    ],
)
def test_an_image_that_the_model_will_not_see_is_warned_of(product, model, rows, warning):
    product.write("a.png", encoded(draw_picture(0, 48, 40)))
    job = [f"model={FIXTURES / model}", f"data.train={product.write_rows('rows.jsonl', 4 * rows)}"]
    assert (
        warning in product.run(*job, *SHORT, "steps=1", product.python_reward(LENGTH_REWARD)).stdout
    )


@pytest.mark.parametrize("within_the_data", [False, full(True)])
@pytest.mark.slow
def test_damage_that_shows_only_when_its_row_is_drawn_costs_no_step(product, within_the_data):
    def write_data(photo, label="b"):
        product.write("late.jpg", photo)
        url = "data:image/jpeg;base64," + base64.b64encode(photo).decode()
        late = {"prompt": "b", "label": label, "image": url if within_the_data else "late.jpg"}
        return product.write_rows(
            "rows.jsonl", [{"prompt": "a", "images": ["a"] * 32}] * 8 + [late]
        )

    whole = encoded(draw_picture(0, 200, 200), "JPEG")
    product.write("a", encoded(draw_picture(0, 8, 8)))
    job = [
        f"model={FIXTURES / 'qwen3_vl'}",
        f"data={{train: {write_data(whole[:-3000])}, shuffle: false}}",
        *[*SHORT, "steps=3", "checkpoint.every=9", product.python_reward(LENGTH_REWARD)],
    ]
    assert "rows.jsonl:9" in product.run(*job, status=2).stderr
    write_data(whole, label="c")
    assert "without its pixels was" in product.run(*job, "--resume", status=2).stderr
    write_data(whole)
    assert "training for 1 step " in product.run(*job, "--resume").stdout


def test_token_counts_are_those_of_the_processor_at_any_size():
    from rankherd._data.images import Vision, grid_for

    for side, least, most in [(28, 3136, 12845056), (32, 65536, 200000), (8, 1, 100)]:
        processor = pictures.transformers.Qwen2VLImageProcessorPil(patch_size=side // 2)
        sizes = torch.randint(20, 4000, (300, 2), generator=torch.Generator().manual_seed(side))
        for height, width in [*sizes.tolist(), (side * 5 // 2, side * 7 // 2), (1, 200)]:
            rows, columns = grid_for(height, width, Vision(side, least, most, 0, 0, 0))
            limits = {"min_pixels": least, "max_pixels": most}
            assert 4 * rows * columns == processor.get_number_of_image_patches(
                height, width, limits
            )


@pytest.mark.parametrize(
    ("row", "setting", "cause"),
    [
        ({"images": ["absent.png"]}, "seed=0", "absent.png, is not a file here"),
        ({"images": ["rows.jsonl"]}, "seed=0", "is in none of the formats"),
        ({"images": ["cut.jpg"]}, "seed=0", "cut.jpg, cannot be read"),
        ({"images": ["thin.png"]}, "seed=0", "at most 200 times"),
        ({"images": ["huge.pgm"]}, "seed=0", "has over 134217728 pixels"),
        ({"images": ["http://localhost/a.png"]}, "seed=0", "is a URL"),
        ({"image": "iVBORw0KGgo" + 99 * "A"}, "seed=0", "looks like base64"),
        ({"videos": ["a.mp4"]}, "seed=0", "has a video"),
        ({"prompt": "<image>b", "picture": "a.png"}, "seed=0", "data.image_key"),
        ({"images": [{"bytes": None}]}, "seed=0", "neither bytes nor a path"),
        ({"prompt": "<image><image>", "images": ["a.png"]}, "seed=0", "has a place for 2"),
        ({"prompt": "<|image_pad|>"}, "seed=0", "has 0 image(s)"),
        ({"images": ["a.png"]}, "data.overlong=truncate", "no image is cut"),
        ({"photo": "a.png"}, "data.image_key=foto", "did you mean data.image_key=photo?"),
    ],
)
def test_a_bad_image_is_named_before_any_model_is_loaded(product, row, setting, cause):
    product.write("a.png", encoded(draw_picture(0, 48, 40)))
    product.write("cut.jpg", encoded(draw_picture(0, 200, 200), "JPEG")[:-3000])
    product.write("thin.png", encoded(draw_picture(0, 603, 3)))
    product.write("huge.pgm", "P5 20000 20000 255 ")
    data = product.write_rows("rows.jsonl", [{"prompt": "a"}] * 3 + [{"prompt": "b", **row}])
    job = [f"model={FIXTURES / 'qwen2_5_vl'}", f"data.train={data}", "data.max_prompt_tokens=30"]
    result = product.run(*job, setting, status=2)
    assert "rows.jsonl:4" in result.stderr
    assert cause in result.stderr
    assert "loading the model" not in result.stdout


@pytest.mark.parametrize("width", [12, 24])
def test_stacked_experts_are_exported_rightly_where_a_matrix_is_square(product, width):
    folder = shutil.copytree(FIXTURES / "qwen3_vl_moe", product.folder / "model")
    config = AutoConfig.from_pretrained(folder)
    config.text_config.moe_intermediate_size = width
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    product.run(f"model={folder}", *SHORT, "steps=1", "optimizer.lr=1e-9")
    before, after = (load_model(f).state_dict() for f in (folder, product.out / "model"))
    torch.testing.assert_close(after, before)


def test_validation_may_lack_images_and_a_resume_may_not_thaw_the_tower(product):
    product.write("a.png", encoded(draw_picture(0, 48, 40)))
    train = product.write_rows("train.jsonl", [{"prompt": "a", "photo": "a.png"}] * 4)
    held_out = product.write_rows("held_out.jsonl", [{"prompt": "b"}] * 9)
    job = [
        f"model={FIXTURES / 'qwen3_vl'}",
        f"data={{train: {train}, validation: {held_out}, image_key: photo}}",
        product.python_reward(LENGTH_REWARD),
        *SHORT,
    ]
    result = product.run(*job, "steps=1", "policy.freeze_vision=true")
    assert "no validation row has an image in 'photo'" in result.stdout
    assert "validation after step 1" in result.stdout
    refused = product.run(*job, "steps=2", "policy.freeze_vision=false", "--resume", status=2)
    assert "policy.freeze_vision was true, and is false" in refused.stderr


@pytest.mark.parametrize(
    ("settings", "source"),
    [
        full(["policy.parallel={dp: 2, zero: 2}", "recovery.snapshots=false"], "checkpoint"),
        (["policy.parallel={dp: 2, zero: 2}", "policy.offload=true"], "snapshot"),
    ],
)
@pytest.mark.slow
def test_a_job_with_a_frozen_tower_recovers(product, settings, source):
    job = [f"model={FIXTURES / 'qwen3_vl'}", *as_verl_saves_them(product), *SHORT, *settings]
    job += ["policy.freeze_vision=true", "steps=4"]
    product.run(*job, "recovery.max_restarts=1", "checkpoint.every=1", "--inject=crash:policy/1@4")
    assert source in product.only_error()["recovery"]["source"]
    assert outcome(product.out) == undisturbed(product, *job)


@pytest.mark.full
def test_sixteen_ranks_with_every_axis_are_killed_and_resume_there_and_on_four(product):
    cluster = Cluster(product, slots=8)
    data, _ = as_verl_saves_them(product)
    hold = product.folder / "hold"
    held_in_step_3 = f"""
import os, time
def score(completions, trainer_state, **_):
    while trainer_state.global_step == 2 and os.path.exists({str(hold)!r}): time.sleep(0.01)
    return [sum(map(ord, turns[0]["content"])) % 7 for turns in completions]
"""
    common = [
        f"model={FIXTURES / 'qwen3_vl_moe'}",
        data,
        product.python_reward(held_in_step_3),
        *SHORT,
        "steps=4",
        "checkpoint.every=2",
        "policy={offload: true, activation_checkpointing: true}",
        "reference.offload=true",
        "rollout.parallel.tp=4",
    ]
    job = [*common, "policy.parallel={dp: 2, tp: 4, pp: 2, ep: 8}"]
    whole = product.folder / "undisturbed"
    ended = cluster.await_end(cluster.submit(*job, out=whole))
    assert ended["state"] == "SUCCEEDED"
    assert {a["node"] for a in ended["actors"] if a["role"] == "policy"} == {"n0", "n1"}
    replayed = assert_replays(whole, steps=4, processed=processed("qwen3_vl_moe"))
    assert replayed.first_gradient_error < 1e-4

    # transformers 4 knows stacked experts only as the fixture has them.
    before, after = (
        {name: tensor.shape for name, tensor in load_file(folder / "model.safetensors").items()}
        for folder in (FIXTURES / "qwen3_vl_moe", whole / "model")
    )
    assert after == before
    trained = load_model(whole / "model").state_dict()
    errors = [(trained[k] - v).flatten() for k, v in replayed.policy.state_dict().items()]
    assert torch.cat(errors).abs().mean() < 1e-6

    hold.touch()
    killed = cluster.submit(*job)
    wait_for((product.out / "checkpoints/step-2/manifest.json").exists)
    for process in product.job_processes():
        process.kill()
    assert cluster.await_end(killed)["state"] == "FAILED"
    hold.unlink()
    smaller = shutil.copytree(product.out, product.folder / "smaller", symlinks=True)
    assert cluster.await_end(cluster.submit(*job, "--resume"))["state"] == "SUCCEEDED"
    assert outcome(product.out) == outcome(whole)

    on_four = [*common, "policy.parallel={tp: 2, pp: 2, ep: 2}", "--resume"]
    assert cluster.await_end(cluster.submit(*on_four, out=smaller))["state"] == "SUCCEEDED"
    drawn = [[s["response_ids"] for s in read_lines(f / "samples.jsonl")] for f in (smaller, whole)]
    assert drawn[0] == drawn[1]
    ours, theirs = (load_model(folder / "model").state_dict() for folder in (smaller, whole))
    assert torch.cat([(ours[k] - theirs[k]).flatten() for k in ours]).abs().mean() < 1e-6


EPISODE_CODE = """
import io, json, urllib.request
from PIL import Image

class Viewer:
    def reset(self, extra, **_):
        image = Image.open(io.BytesIO(bytes.fromhex(extra)))
        return [{"type": "image", "image": image}, {"type": "text", "text": "too?"}]

def look(row, base_url, api_key):
    image = {"type": "image_url", "image_url": {"url": row["images"][0]}}
    body = {"messages": [{"role": "user", "content": [image, {"type": "text", "text": "Is it"}]}]}
    headers = {"Authorization": f"Bearer {api_key}"}
    url = f"{base_url}/chat/completions"
    urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers))
"""


@pytest.mark.parametrize(
    "episode", ["environment: 'code.py:Viewer'", full("program: 'code.py:look'")]
)
def test_an_episode_sees_the_images_of_its_row_and_its_environment(product, episode):
    own, extra = draw_picture(0, 50, 30), draw_picture(1, 20, 37)
    row = {"prompt": "Is it", "images": [str(product.write("own.png", encoded(own)))]}
    rows = product.write_rows("rows.jsonl", [row | {"extra": encoded(extra).hex()}])
    product.write("code.py", EPISODE_CODE)
    reward = product.python_reward(
        "def score(solution_str): return sum(map(ord, solution_str)) % 7"
    )
    data = f"data={{train: {rows}, prompts_per_step: 1}}"
    product.run(
        f"model={FIXTURES / 'qwen3_vl'}", data, reward, f"episode={{{episode}}}", *SHORT, "steps=1"
    )
    parts = [own, "Is it", *([extra, "too?"] if "Viewer" in episode else [])]
    result = assert_replays(product.out, steps=1, processed=processed("qwen3_vl", [parts]))
    assert result.first_gradient_error < 1e-4
