"""
What does privacy cost in accuracy?
===================================

Under DP-SGD, each client clips every example's gradient and adds noise, so that its updates reveal little
about any one row. A smaller ε is a stronger guarantee. Four clients share 1,437 handwritten digits here.
"""

import widefed

privacy = ["none", *(f"dp-sgd:epsilon={epsilon}" for epsilon in (0.5, 1, 2, 4, 8))]
sweep = widefed.sweep(
    model="linear", clients=4, batch_size=128, lr=1, rounds=20, vary={"privacy": privacy, "seed": range(8)}
)
sweep.plot().show()

# %%
# From ε = 4 upwards, privacy costs about five points here, and less noise gains little. Below ε = 2 the
# accuracy falls steeply, since each client has only about 360 rows. The learning rate is the same for every
# ε, and the noise is secret, so the figure changes a little from run to run. :doc:`/docs/privacy` explains
# what ε protects.

# sphinx_gallery_start_ignore
plain, half, one, two, four, eight = sweep.table["test_accuracy"]
assert 0.03 < plain - eight < 0.07
assert abs(eight - four) < 0.025
assert half + 0.1 < one < two - 0.02
# sphinx_gallery_end_ignore
