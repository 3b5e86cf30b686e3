// The instructions of sm_90a that move and multiply tiles: barriers in shared memory, the tensor
// memory accelerator (TMA) and warpgroup products. Addresses are offsets into shared memory.

// The driver's description of a matrix, and of the box that one copy moves. A box's rows are 128
// bytes, which are swizzled in shared memory. What lies outside the matrix reads as zeros.
struct alignas(64) TensorMap {
    u64 opaque[16];
};

INLINE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

INLINE void cluster_barrier() {
    asm volatile("barrier.cluster.arrive.release; barrier.cluster.wait.acquire;" ::: "memory");
}

// A phase ends after so many arrivals, and once the bytes that it was told to expect have landed.
struct Barrier {
    u32 address;

    INLINE void initialise(u32 arrivals) const {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals));
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }

    INLINE void arrive() const {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
    }

    INLINE void arrive_expecting(u32 bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                     ::"r"(address), "r"(bytes) : "memory");
    }

    // Arrives at this barrier's counterpart in the cluster's block of this rank.
    INLINE void arrive_in(u32 rank) const {
        asm volatile("{ .reg .b32 far; mapa.shared::cluster.u32 far, %0, %1;"
                     "mbarrier.arrive.shared::cluster.b64 _, [far]; }"
                     ::"r"(address), "r"(rank) : "memory");
    }

    // Waits for the end of the phase with this parity.
    INLINE void wait(u32 parity) const {
        asm volatile("{ .reg .pred done; again:"
                     "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
                     "@!done bra again; }"
                     ::"r"(address), "r"(parity) : "memory");
    }
};

// Starts to copy the box whose corner is at `column` and `row`.
INLINE void fetch_box(const TensorMap& map, int column, int row, u32 to, Barrier landed) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3}], [%4];"
                 ::"r"(to), "l"(&map), "r"(column), "r"(row), "r"(landed.address) : "memory");
}

// The same, into both blocks of a cluster of two.
INLINE void fetch_box_for_pair(const TensorMap& map, int column, int row, u32 to, Barrier landed) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;"
                 ::"r"(to), "l"(&map), "r"(column), "r"(row), "r"(landed.address),
                 "h"((unsigned short)0b11) : "memory");
}

// Lets the TMA see what this thread has written to shared memory.
INLINE void publish_to_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

INLINE void store_box(const TensorMap& map, int column, int row, u32 from) {
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
                 "cp.async.bulk.commit_group;"
                 ::"l"(&map), "r"(column), "r"(row), "r"(from) : "memory");
}

// Waits until all but this thread's latest PENDING stores have read their boxes.
template <int PENDING> INLINE void wait_for_stores() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// Writes a warp's four 8 × 8 matrices. Each lane gives the address of one of their rows.
INLINE void store_matrices(u32 row, const u32 (&pairs)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(row), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]) : "memory");
}

// How a warpgroup product finds an operand: in boxes of 64 rows, with 1 KiB to each eight of them.
INLINE u64 operand_at(u32 address) {
    constexpr u64 SWIZZLED = 1, BOX_BYTES = 8192, EIGHT_ROWS_BYTES = 1024;
    return SWIZZLED << 62 | EIGHT_ROWS_BYTES / 16 << 32 | BOX_BYTES / 16 << 16 | address / 16 & 0x3fff;
}

INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void end_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but the latest PENDING groups of products.
template <int PENDING> INLINE void wait_for_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving a use of `sums` across a wait, which it cannot see is related.
template <int N> INLINE void pin(float (&sums)[N]) {
    UNROLL for (int i = 0; i < N; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}
