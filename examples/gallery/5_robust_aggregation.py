"""
Does the median stop faulty clients?
====================================

Two of the ten clients send their update reversed and five times as large. We aggregate by the mean and by
each coordinate's median, on clients that are alike and on clients that each hold about two digits.
"""

import widefed

sweep = widefed.sweep(
    model="linear",
    rounds=30,
    faults="sign-flip:share=0.2,scale=5",
    weighting="uniform",
    vary={"aggregate": ["mean", "median"], "partition": ["iid", "shards"], "seed": range(10)},
)
sweep.plot().show()

# %%
# The mean learns next to nothing. On IID clients, the median stops the attack and passes 90%. On skewed
# clients it still beats the mean, but stays far below that: it assumes that honest updates are alike.
# :doc:`/docs/unreliable-clients` has the other rules.

# sphinx_gallery_start_ignore
accuracy = sweep.table.set_index(["aggregate", "partition"])["test_accuracy"]
assert accuracy["mean"].max() < 0.25
assert accuracy["median", "iid"] > 0.9
assert 0.3 < accuracy["median", "shards"] < 0.7
# sphinx_gallery_end_ignore
