"""The statements that the experiments on wide networks test. Their numbers are those of Otiobo (2023)."""

from widefed.report.statements import Statement

FLOW = Statement(
    "The Wasserstein gradient flow (3.3.4, 3.3.6)",
    r"""Let $\mu$ be the distribution of the neurons $z = (a, w)$, and $J(z\,|\,\mu)$ their mean potential. As
    the step shrinks and the width grows, gradient descent tends to
    $$\dot{z} = -\nabla J(z\,|\,\mu), \qquad \partial_t\,\mu = \mathrm{div}\,(\mu\,\nabla J).$$""",
)
GLOBAL_CONVERGENCE = Statement(
    "Theorem 3.4.1",
    r"""Let a neuron's function be smooth and 2-homogeneous in its weights, and let the measure $\rho_0$ on
    the sphere have finite mass and full support. If the flow $\rho_t$ converges weakly, then
    its limit $\rho$ is a global minimum of the risk, so that
    $$J(\psi\,|\,\rho) \geq 0 \ \text{ on the sphere,} \qquad
    J(\psi\,|\,\rho) = 0 \ \text{ on the support of } \rho.$$""",
)
BEYOND_THE_THEOREM = (
    "ReLU is not smooth and these widths are finite, so the theorem does not cover these runs."
)
POLAR_FORM = Statement(
    "The polar form (3.4.1)",
    r"""Write each neuron as $z = \lambda\psi$ with $\|\psi\| = 1$. Then the flow is
    $$\dot{\lambda} = -2\lambda\, J(\psi), \qquad \dot{\psi} = -(I - \psi\psi^\top)\,\nabla J(\psi),$$
    and the measure $\rho$ that gives each $\psi$ the mass $\lambda^2/m$ follows
    $$\partial_t\,\rho = -4J\rho + \mathrm{div}\,(\rho\,\nabla J).$$""",
)
JKO_STEP = Statement(
    "The JKO step",
    r"""The implicit step of length $\gamma$ for the risk $F$ is
    $$\mu_{k+1} \in \underset{\nu}{\mathrm{argmin}}\ F(\nu) + \frac{W_2^2(\mu_k, \nu)}{2\gamma}.$$
    Since $\nu = \mu_k$ is a candidate, $F(\mu_{k+1}) + W_2^2(\mu_k, \mu_{k+1})/(2\gamma) \leq F(\mu_k)$ for
    every $\gamma$.""",
)
EULER_SCHEME = Statement(
    "Residual networks and neural ODEs (1.0.1, 1.0.3)",
    r"""With $h = T/N$, $W_j = W(jh)$ and $b_j = b(jh)$, a residual network of depth $N$ is Euler's scheme
    for a neural ODE:
    $$z_{j+1} = z_j + h\,\sigma(W_j z_j + b_j), \qquad \dot{z} = \sigma(W(t)\,z + b(t)).$$
    If $\sigma$, $W$ and $b$ are Lipschitz, then $\|z_N - z(T)\| = O(1/N)$.""",
)
SIGN_COUNTING = Statement(
    "Sign counting",
    r"""The flow conserves $a^2 - \|w\|^2$, so a neuron that starts with $|a| = \|w\|$ keeps its sign. With
    random signs, a student of width $m$ has as many of each sign as a teacher of width $k$ with probability
    $$P\,(k \leq \mathrm{Binomial}(m + k, 1/2) \leq m).$$""",
)
EXACT_RISK = Statement(
    "The exact risk",
    r"""For standard normal inputs, and with $\theta$ the angle between $u$ and $v$,
    $$\mathbb{E}\,[\mathrm{relu}(u \cdot x)\,\mathrm{relu}(v \cdot x)]
    = \frac{\|u\|\,\|v\|}{2\pi}\,(\sin\theta + (\pi - \theta)\cos\theta).$$""",
)
SCALINGS = Statement(
    "The two scalings",
    r"""A network of width $m$ is
    $$f(x) = m^{-c}\,\sum_i\, a_i\,\mathrm{relu}(w_i \cdot x).$$
    Under mean-field scaling $c = 1$, and neurons move by $O(1)$ at any width. Under lazy scaling $c = 1/2$,
    they move by $O(m^{-1/2})$, and in the limit the tangent kernel is constant.""",
)
UNIVERSAL_APPROXIMATION = Statement(
    "Universal approximation",
    r"""Let $\sigma$ be continuous and not a polynomial. For each continuous $f$ on the unit cube and each
    $\varepsilon > 0$, some two-layer network has
    $$\max_x\ \left|\,f(x) - \sum_i\, a_i\,\sigma(w_i \cdot x + b_i)\,\right| < \varepsilon.$$""",
)
CERTIFICATE = Statement(
    "The certificate",
    r"""If $M$ bounds the mass of some minimiser, then the risk's convexity in the measure $\rho$ gives
    $$F(\rho) - F^* \leq \int\, J\,d\rho + M\,\max\,(0,\ -\min_{\|\psi\| = 1} J(\psi)).$$""",
)
LINEAR_LIMIT = Statement(
    "Linear networks at any width",
    r"""Let $C$ be the neurons' second moment, and let the matrix $A_k$ take a neuron through client $k$'s
    local steps. With $\bar{A} = \Sigma_k\, p_k A_k$, a round of FedAvg and a round of mixing are
    $$C \leftarrow \bar{A}\,C\bar{A}^\top, \qquad C \leftarrow \sum_k\, p_k\, A_k C A_k^\top.$$""",
)
LAZY_LIMIT = Statement(
    "Lazy networks at infinite width",
    r"""With the tangent kernel $\Theta$ and the square loss, a round of FedAvg moves the training outputs by
    $f \leftarrow f - \Theta P\,(f - y)$, where $P$ has a diagonal block for each client:
    $$P_k = \frac{p_k\,\eta}{n_k}\ \sum_{j < \tau}\ (I - \eta\,\Theta_{kk}/n_k)^j.$$""",
)
MIXING = Statement(
    "Averaging and mixing",
    r"""Let $T_k$ take a neuron through client $k$'s local steps. Averaging the weights and mixing the
    measures are
    $$\mu \leftarrow \left(\sum_k\, p_k T_k\right)_{\#}\mu,
    \qquad \mu \leftarrow \sum_k\, p_k\,(T_k)_{\#}\mu.$$
    Only mixing averages the functions, so that its risk is at most the mean of their risks.""",
)
