"""The convergence theorems that several reports use. Numbers such as 4.2.5 are those of Otiobo (2023)."""

from widefed.report.statements import Statement

CONVEX = Statement(
    "Theorem 4.2.5",
    r"""Let each $F_k$ be convex and $L$-smooth, let a minibatch gradient have variance at most $\sigma^2$,
    and let $\|\nabla F_k - \nabla F\| \leq \zeta$ everywhere. All $K$ clients take $\tau$ steps in each of
    $T$ rounds, at $\eta \leq 1/(4L)$, from a start at distance $D$ from a minimum. Then the mean $\bar{w}$ of
    their iterates has
    $$\frac{1}{\tau T}\;\sum_{t,j}\;\mathbb{E}\,[F(\bar{w}_{t,j}) - F^*] \leq \frac{D^2}{2\eta\tau T}
    + \frac{\eta\sigma^2}{K} + 4\tau\eta^2 L\sigma^2 + 18\tau^2\eta^2 L\zeta^2.$$""",
)
DRIFT = Statement(
    "Lemma 4.2.4",
    r"""Under the assumptions of Theorem 4.2.5, each client stays near the clients' mean:
    $$\mathbb{E}\,\|w_k - \bar{w}\|^2 \leq 18\tau^2\eta^2\zeta^2 + 4\tau\eta^2\sigma^2.$$""",
)
TUNED = Statement(
    "The tuned rate (4.2.7)",
    r"""At the learning rate that balances its terms, the bound of Theorem 4.2.5 is at most
    $$\frac{2LD^2}{\tau T} + \frac{2\sigma D}{\sqrt{K\tau T}}
    + 5\left(\frac{L\sigma^2 D^4}{\tau T^2}\right)^{1/3}
    + 19\left(\frac{L\zeta^2 D^4}{T^2}\right)^{1/3}.$$""",
)
NONCONVEX = Statement(
    "The non-convex bound",
    r"""Let each $F_k$ be $L$-smooth, with weight $p_k$, and let
    $\Sigma_k\, p_k\|\nabla F_k\|^2 \leq \beta^2\|\nabla F\|^2 + \kappa^2$ everywhere. If every client
    takes part in every round and $2\eta L\tau\sqrt{2\beta^2 + 1} \leq 1$, then the mean over rounds of
    $\mathbb{E}\,\|\nabla F\|^2$ is at most
    $$\frac{4\,(F(w_0) - \inf F)}{\eta\tau T} + 4\eta L\sigma^2\,\sum_k\, p_k^2
    + 6\eta^2 L^2\sigma^2(\tau - 1) + 12\eta^2 L^2\kappa^2\tau(\tau - 1).$$""",
)
SAMPLED = Statement(
    "The non-convex bound for sampled cohorts",
    r"""Let each of $K$ equally weighted $F_k$ be $L$-smooth, and let the mean of $\|\nabla F_k\|^2$ be at
    most $\beta^2\|\nabla F\|^2 + \kappa^2$ everywhere. Each round draws $m$ clients without replacement, and
    $s = (K - m)/(m(K - 1))$. If $2\eta L\tau\sqrt{2\beta^2 + 1} \leq 1$ and
    $4\eta L\tau s(4\beta^2 - 3) \leq 1$, then the mean over rounds of $\mathbb{E}\,\|\nabla F\|^2$ is at most
    $$\frac{4\,(F(w_0) - \inf F)}{\eta\tau T} + \frac{4\eta L\sigma^2}{m} + 6\eta^2 L^2\sigma^2(\tau - 1)
    + 12\eta^2 L^2\kappa^2\tau(\tau - 1) + 8\eta\tau L\kappa^2 s.$$
    This bound is widefed's own, and its manual has the proof.""",
)
PARTICIPATION = Statement(
    "Theorem 1 of Jhunjhunwala et al. (2022)",
    r"""Let each of $K$ equally weighted $F_k$ be $L$-smooth, and let $\|\nabla F_k - \nabla F\| \leq \zeta$
    everywhere. Each round draws $m$ clients without replacement, $s = (K - m)/(m(K - 1))$, and the server's
    learning rate is 1. If $24\eta L\tau \leq 1$, then the mean over rounds of $\mathbb{E}\,\|\nabla F\|^2$ is
    at most
    $$\frac{4\,(F(w_0) - \inf F)}{\eta\tau T} + \frac{4\eta L\sigma^2}{m} + 8\eta^2 L^2\sigma^2(\tau - 1)
    + 32\eta^2 L^2\zeta^2\tau(\tau - 1) + 12\eta\tau L\zeta^2 s.$$
    The constants are those of the proof in the paper's supplement.""",
)
