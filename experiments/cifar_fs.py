"""New classes of photos on a pretrained backbone, beside the plain baselines on its features."""

from pathlib import Path

import tyro

from spirula.tasks import FitFewShot, evaluate_fewshot, fit_fewshot


def main(
    data: Path,
    /,
    out: Path,
    embedding: str = "timm/resnet18.a1_in1k",
    image_size: int | None = None,
) -> None:
    """Args:
    data: a folder with CIFAR-FS's train.zip, validation.zip and test.zip.
    out: a new folder for the model.
    """
    named = {"embedding": embedding, "image_size": image_size}
    model = fit_fewshot(
        FitFewShot(data / "train.zip", validation=data / "validation.zip", out=out, **named)
    )
    size = sum(path.stat().st_size for path in out.iterdir())
    print(f"The folder has {size / 1e6:.1f} MB, and the trust in SNAIL is {float(model.trust):.2f}")
    for shots in (1, 5):
        print(evaluate_fewshot(model, data / "test.zip", shots=shots), flush=True)


if __name__ == "__main__":
    tyro.cli(main)
