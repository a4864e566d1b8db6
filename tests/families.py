"""One config for each combination of features that takes its own path through the kernel."""


def one_of_each_family(configs):
    def family(c):
        shape = (c.swap, c.overlap, c.wgmma_cols < c.cols, c.ctas_per_sm, c.row_blocks)
        shape += (c.halves_tiles, c.batch_blocks > 4, c.storage.delegates_stores)
        sharing = (c.cluster_m, c.cluster_n, c.split_k > 1)
        return {("shape", *shape), ("sharing", c.swap, *sharing), ("warpgroups", c.warpgroups)}

    seen, chosen = set(), []
    for config in sorted(configs):
        if not family(config) <= seen:
            seen |= family(config)
            chosen.append(config)
    return chosen
