description: Each agent learns from the decisions of eight others, mostly of its own group.
population:
  size: 20000
  gaussian:
    weights: {skill: 1.0}
    groups:
      advantaged: {mean: [0.25]}
      disadvantaged: {mean: [-0.25]}
agents:
  network: {neighbours: 8, homophily: 0.9, trust: 1}
