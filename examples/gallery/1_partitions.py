"""
What does a partition do to the clients' data?
==============================================

A partition divides one data set among simulated clients. Here four of them divide the handwritten digits
among ten clients, and the same linear model trains on each.
"""

import matplotlib.pyplot as plt

import widefed

partitions = ["iid", "dirichlet:alpha=1", "dirichlet:alpha=0.1", "labels:per_client=2"]
sweep = widefed.sweep(
    model="linear", per_round=3, rounds=20, vary={"partition": partitions, "seed": range(10)}
)
table = sweep.table.set_index("partition")

figure, panels = plt.subplots(2, 2, figsize=(7, 6), sharex=True, sharey=True, layout="constrained")
for axes, partition, run in zip(panels.flat, partitions, sweep.results[::10], strict=True):
    counts = run.labels.astype(int)
    axes.scatter(counts["client"], counts["label"], s=1.6 * counts["examples"])
    accuracy, margin = 100 * table.loc[partition, ["test_accuracy", "test_accuracy_margin"]]
    axes.set_title(f"{partition}\nTest accuracy {accuracy:.1f} ± {margin:.1f}%", fontsize=11)
    axes.set(xlabel="Client", ylabel="Digit", xticks=range(10), yticks=range(10))
    axes.label_outer()
plt.show()

# %%
# A dot's area is the number of rows of that digit at that client, for the first seed. An accuracy is the mean
# of ten seeds, with its 95% interval.
#
# Mild skew costs little. With strong skew, the three clients of a round lack some digits altogether, so the
# accuracy is lower and varies more from seed to seed. A small ``alpha`` also makes the clients' sizes
# unequal. :doc:`/docs/settings` defines every partition.

# sphinx_gallery_start_ignore
iid, mild, *strong = table.itertuples()
assert abs(iid.test_accuracy - mild.test_accuracy) < 0.02
assert all(each.test_accuracy + each.test_accuracy_margin < iid.test_accuracy for each in strong)
assert all(each.test_accuracy_margin > 2 * iid.test_accuracy_margin for each in strong)
# sphinx_gallery_end_ignore
