"""Label every pixel of a texture mosaic as brick, grass or gravel, and refine that with a CRF.

The network trains on mosaics from the photographs' left halves, and is tested on their right.
"""

import time
from pathlib import Path

from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from mosaics import LEFT_HALF, RIGHT_HALF, TEXTURES, make_mosaics

from convdispatch.structured import RecurrentLabeler, crf_refine

COLOURS = ("#c8553d", "#74b566", "#41506b")


def main(train_count=256, test_count=128, **settings):
    start = time.perf_counter()
    model = RecurrentLabeler(random_state=0, **settings).fit(
        *make_mosaics(train_count, LEFT_HALF, seed=0)
    )
    print(f"fitted {train_count} mosaics in {time.perf_counter() - start:.0f} s")

    images, truth = make_mosaics(test_count, RIGHT_HALF, seed=1)
    stages = {f"step {i}": labels for i, labels in enumerate(model.staged_predict(images), 1)}
    stages["CRF"] = model.classes_[crf_refine(model.predict_proba(images), images).argmax(axis=1)]
    accuracies = {name: (labels == truth).mean() for name, labels in stages.items()}
    for name, accuracy in accuracies.items():
        print(f"{name:7} {accuracy:.2%} of test pixels")

    panels = {"truth": truth} | {f"{name}: {accuracies[name]:.1%}": stages[name] for name in stages}
    figure = Figure(figsize=(1.6 * len(panels) + 1.6, 7.2), layout="constrained")
    rows = figure.subplots(4, 1 + len(panels), subplot_kw={"xticks": [], "yticks": []})
    for n, (first, *others) in enumerate(rows):
        first.imshow(images[n, 0], cmap="gray")
        for axes, labels in zip(others, panels.values(), strict=True):
            axes.imshow(labels[n], ListedColormap(COLOURS), vmin=0, vmax=2, interpolation="nearest")
    for axes, title in zip(rows[0], ["image", *panels], strict=True):
        axes.set_title(title)
    patches = [Patch(color=colour) for colour in COLOURS]
    figure.legend(patches, TEXTURES, loc="outside lower center", ncols=3)
    Path("output").mkdir(exist_ok=True)
    figure.savefig("output/label_pixels.png")
    return accuracies


if __name__ == "__main__":
    main()
