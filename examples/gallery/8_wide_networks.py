"""
Does a learning rate carry over to a wider network?
===================================================

Tuning is cheap on a narrow network, but helps only if a learning rate has the same effect on a wide one. We
train two-layer networks of three widths on skewed digits, under mean-field scaling and under PyTorch's own.
"""

import matplotlib.pyplot as plt

import widefed

widths, rates = [64, 256, 1024], [0.03, 0.1, 0.3, 1]
figure, panels = plt.subplots(1, 2, figsize=(7, 3.6), sharey=True, layout="constrained")
losses = {}
for axes, scaling in zip(panels, ["mean-field", "standard"], strict=True):
    sweep = widefed.sweep(
        model=f"wide:scaling={scaling}",
        partition="shards",
        batch_size=32,
        rounds=8,
        vary={"model.width": widths, "lr": rates, "seed": range(3)},
    )
    losses[scaling] = sweep.table.pivot(index="lr", columns="model.width", values="test_loss")
    losses[scaling].plot(ax=axes, marker="o", logx=True, title=f"scaling={scaling}")
    axes.set(xlabel="Learning rate", ylabel="Test loss, mean of three seeds")
    axes.set_xticks(rates, map(str, rates))
    axes.legend(title="Width")
plt.show()

# %%
# Under mean-field scaling the curves nearly coincide, so the narrow network predicts the wide one's loss.
# Under standard scaling they do not. On this coarse grid the best learning rate is 0.3 in both cases, and the
# wide standard network has the lowest loss of all. :doc:`/docs/infinite-width` goes up to a width of 8,192.

# sphinx_gallery_start_ignore
spread = {scaling: (each.max(axis=1) / each.min(axis=1)).max() for scaling, each in losses.items()}
assert spread["mean-field"] < 1.15 < 1.5 < spread["standard"]
assert all((each.idxmin() == 0.3).all() for each in losses.values())
assert losses["standard"][1024].min() < losses["mean-field"].min(axis=None)
# sphinx_gallery_end_ignore
