"""One config for each combination of features that takes its own path through the kernel."""


def one_of_each_variant(configs):
    def variant(c):
        shape = (c.swap, c.overlap, c.wgmma_cols < c.cols, c.ctas_per_sm, c.row_blocks)
        shape += (c.has_subtiles, c.unroll_blocks > 4, c.storage.has_store_warp)
        sharing = (c.cluster_m, c.cluster_n, c.split_k > 1)
        paths = ("shape", *shape), ("sharing", c.swap, *sharing), ("warpgroups", c.warpgroups)
        if c.format.name != "128x128":  # the outline's paths are the same
            paths = [(c.format, c.swap, c.has_subtiles, c.split_k > 1)]
            paths += [(c.format, c.tile_m >= 64, c.overlap)] * c.is_packed
        return {(c.fusion, *path) for path in paths}

    seen, chosen = set(), []
    for config in sorted(configs):
        if not variant(config) <= seen:
            seen |= variant(config)
            chosen.append(config)
    return chosen
