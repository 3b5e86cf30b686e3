// A matrix product with its low-rank updates and its epilogue, in one pass over the result. Defined by
// MatMul.
//
//   maps   of out [ROWS, COLUMNS], and of each term's a [ROWS, depth] and b. The first term is the
//          product itself. `a` is contiguous along its depth, and `b` along either side.
//   scale  [1]  what the first term is multiplied by; not read unless that is in FP8
//
// Launch: a block for each multiprocessor, in clusters of two. A cluster takes pairs of tiles that
//         lie one above the other, so each block fetches half of their `b` for both. One warp fills
//         a ring of STAGES buffers, two warpgroups multiply 64 rows each, and any other warps run
//         the epilogue.
// Cost:   bound by the tensor cores. Sums are f32, in a fixed order.

static_assert(STAGES * STAGE_BYTES + Output::BYTES + 16 <= BARRIERS);

extern "C" __global__ void __cluster_dims__(2) __launch_bounds__(Output::THREADS, 1)
product(const __grid_constant__ Maps maps, const float* scale, EPILOGUE_PARAMETERS) {
    extern __shared__ __align__(1024) char memory[];
    Ring ring = {shared_address(memory)};
    Output output = {memory + STAGES * STAGE_BYTES};
    if (threadIdx.x < STAGES) {
        const Ring at = {ring.shared, threadIdx.x};
        at.filled().initialise(1);
        at.emptied().initialise(2 * WARPS);
    }
    if (threadIdx.x == 0) output.initialise();
    cluster_barrier();  // Both blocks' barriers are ready.
    AWAIT_INPUTS

    if (threadIdx.x < FETCHER) {
        const float factor = IS_SCALED ? *scale : 1;
        float sums[SUMS];
        EACH_PAIR {
            const Tile tile(pair);
            each_term<TERMS>(tile, [&](auto term, int index) {
                term.multiply(sums, index > 0, ring);
                if (IS_SCALED && index == 0) UNROLL for (float& sum : sums) sum *= factor;
            });
            output.write(sums, maps.out, tile);
        }
        output.finish();
    } else if (threadIdx.x == FETCHER) {
        EACH_PAIR {
            const Tile tile(pair);
            each_term<TERMS>(tile, [&](auto term, int index) {
                term.fetch(maps.terms[index].a, maps.terms[index].b, tile, ring);
            });
        }
    } else if (threadIdx.x >= FETCHER + 32) {
        output.run_epilogue(EPILOGUE_ARGUMENTS);
    }
    __syncwarp();
    cluster_barrier();  // The other block has stopped arriving at this one's barriers.
}
