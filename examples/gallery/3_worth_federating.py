"""
Is federating worth it?
=======================

scikit-learn's diabetes table has 442 patients. We give them at random to one large site and three small ones,
and predict how far the disease progresses in a year. :func:`widefed.compare` tunes and scores three ways to
train: federated, on the pooled rows, and at each site alone.
"""

import textwrap

import numpy as np
from sklearn.datasets import load_diabetes

import widefed

patients = load_diabetes(as_frame=True).frame
sites = np.repeat(["Large", "Small A", "Small B", "Small C"], [352, 30, 30, 30])
patients["site"] = np.random.default_rng(0).permutation(sites)

comparison = widefed.compare(data=patients, target="target", client_column="site", model="linear")
comparison.plot().show()

# %%
# The large site gains nothing. Each small site's error falls, to that of pooled training, but with 30
# patients its interval is too wide to show that by itself. The verdict therefore also tests the average site:

print(textwrap.fill(comparison.verdict, 90))

# %%
# These sites differ only in size, which favours federating. :doc:`/docs/your-table` goes through a table
# whose sites differ in their patients too.

# sphinx_gallery_start_ignore
gains = comparison.scores.query("way == 'federated_minus_local' and rows == 'own' and metric == 'rmse'")
average, large, *small = gains.itertuples()
assert (average.verdict, large.client) == ("better", "Large")
assert abs(large.value) < 1
assert all(each.value < -5 and each.verdict == "within noise" for each in small)
# sphinx_gallery_end_ignore
