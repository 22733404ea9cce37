// The gather and scatter kernels. After a change, run scripts/build-ptx.
//
// A launch's work is the 16-byte units of all its tiles, numbered in order, and each thread block
// takes an equal share. A thread always moves a whole unit on the slot's side, in one access, and
// on the pool's side in as many pieces as the tile's alignment asks. launch.rs mirrors the structs.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

constexpr u32 THREADS = 512;
constexpr u32 MAX_BLOCKS = 512;
// Tile descriptors are in host memory, so they are fetched several to a round trip.
constexpr u32 TILES_AT_ONCE = 16;
// Loads that a thread issues before it waits for the first.
constexpr u32 IN_FLIGHT = 4;

struct Divisor {
  u32 value, magic, shift;

  // Returns n / value and leaves the remainder in n. Exact below 2^31.
  __device__ u32 split(u32& n) const {
    u32 quotient = (__umulhi(n, magic) + n) >> shift;
    n -= quotient * value;
    return quotient;
  }
};

struct Tile {
  u64 pool, slot;
  const u32* table;
  u64 block_stride, head_stride, token_stride, run_stride;
  u32 first_unit, bytes, slot_unit, width, skipped;
  Divisor run_bytes, row_bytes, tokens, block_tokens;
  u32 padding;

  // Where in the pool the tile's byte `n` is.
  template <bool DENSE_ROWS>
  __device__ u64 locate(u32 n) const {
    u32 token = row_bytes.split(n);
    u32 head = tokens.split(token);
    token += skipped;
    u32 block = __ldg(table + block_tokens.split(token));
    u64 at = pool + block * block_stride + head * head_stride + token * token_stride;
    if (!DENSE_ROWS) at += run_bytes.split(n) * run_stride;
    return at + n;
  }
};
static_assert(sizeof(Tile) == 128, "launch.rs has the same layout");

struct Launch {
  const Tile* tiles;
  u64* sums;
  u64 seed;
  u32 units, share;
  // The tile in which each block starts, and then the last tile.
  u16 first_tile[MAX_BLOCKS + 4];
};

// checksum.rs has the same function.
__device__ u64 term(u64 seed, u32 index, uint4 unit) {
  u64 weight = seed + index * 0x9E3779B97F4A7C15ull;
  weight = (weight ^ (weight >> 32)) * 0xD6E8FEB86659FD93ull;
  weight = (weight ^ (weight >> 32)) | 1;
  return weight * (unit.x * 0xBF58476D1CE4E5B9ull + unit.y * 0x94D049BB133111EBull +
                   unit.z * 0xFF51AFD7ED558CCDull + unit.w * 0xC4CEB9FE1A85EC53ull);
}

// Units `begin..end` of a tile that is made of aligned units in the pool too.
template <bool GATHER>
__device__ u64 copy_units(const Tile& tile, u32 begin, u32 end, u64 seed) {
  u64 sum = 0;
  uint4* slot = (uint4*)tile.slot;
  for (u32 first = begin + threadIdx.x; first < end; first += THREADS * IN_FLIGHT) {
    uint4 units[IN_FLIGHT];
#pragma unroll
    for (u32 k = 0; k < IN_FLIGHT; k++) {
      u32 i = first + k * THREADS;
      if (i < end) units[k] = __ldcs(GATHER ? (uint4*)tile.locate<true>(i * 16) : slot + i);
    }
#pragma unroll
    for (u32 k = 0; k < IN_FLIGHT; k++) {
      u32 i = first + k * THREADS;
      if (i < end) {
        __stcg(GATHER ? slot + i : (uint4*)tile.locate<true>(i * 16), units[k]);
        sum += term(seed, tile.slot_unit + i, units[k]);
      }
    }
  }
  return sum;
}

// Units `begin..end` of any tile, each as several pieces of the pool.
template <bool GATHER, typename Piece>
__device__ u64 copy_pieces(const Tile& tile, u32 begin, u32 end, u64 seed) {
  constexpr u32 PIECES = 16 / sizeof(Piece);
  u64 sum = 0;
  for (u32 i = begin + threadIdx.x; i < end; i += THREADS) {
    union {
      uint4 whole;
      Piece pieces[PIECES];
    } unit = {};
    Piece* slot = (Piece*)tile.slot + i * PIECES;
    // The tile's last unit may be short, and the padding after it is not touched.
    u32 count = min(PIECES, (tile.bytes - i * 16) / (u32)sizeof(Piece));
    if (!GATHER && count == PIECES) unit.whole = __ldcs((uint4*)slot);
#pragma unroll
    for (u32 k = 0; k < PIECES; k++) {
      if (k < count) {
        Piece* pool = (Piece*)tile.locate<false>(i * 16 + k * sizeof(Piece));
        if (GATHER) {
          unit.pieces[k] = __ldca(pool);
        } else {
          if (count < PIECES) unit.pieces[k] = __ldcs(slot + k);
          __stcg(pool, unit.pieces[k]);
        }
      }
    }
    if (GATHER && count == PIECES) {
      __stcg((uint4*)slot, unit.whole);
    } else if (GATHER) {
#pragma unroll
      for (u32 k = 0; k < PIECES; k++) {
        if (k < count) __stcg(slot + k, unit.pieces[k]);
      }
    }
    sum += term(seed, tile.slot_unit + i, unit.whole);
  }
  return sum;
}

__device__ u64 warp_sum(u64 sum) {
  for (u32 lanes = 16; lanes > 0; lanes /= 2) sum += __shfl_down_sync(~0u, sum, lanes);
  return sum;
}

template <bool GATHER>
__device__ void copy(const Launch& launch) {
  __shared__ Tile tiles[TILES_AT_ONCE];
  __shared__ u64 warp_sums[THREADS / 32];
  static_assert(sizeof(tiles) <= THREADS * sizeof(u32), "a thread fetches one word");

  u32 block_begin = blockIdx.x * launch.share;
  u32 block_end = min(block_begin + launch.share, launch.units);
  u32 tiles_end = launch.first_tile[blockIdx.x + 1] + 1;
  u64 sum = 0;
  for (u32 next = launch.first_tile[blockIdx.x]; next < tiles_end; next += TILES_AT_ONCE) {
    u32 count = min(TILES_AT_ONCE, tiles_end - next);
    __syncthreads();
    if (threadIdx.x < count * (sizeof(Tile) / sizeof(u32))) {
      ((u32*)tiles)[threadIdx.x] = __ldcv((const u32*)(launch.tiles + next) + threadIdx.x);
    }
    __syncthreads();
    for (u32 t = 0; t < count; t++) {
      const Tile& tile = tiles[t];
      u32 begin = max(block_begin, tile.first_unit) - tile.first_unit;
      u32 end = min(block_end - tile.first_unit, (tile.bytes + 15) / 16);
      switch (tile.width) {
        case 16: sum += copy_units<GATHER>(tile, begin, end, launch.seed); break;
        case 8: sum += copy_pieces<GATHER, u64>(tile, begin, end, launch.seed); break;
        case 4: sum += copy_pieces<GATHER, u32>(tile, begin, end, launch.seed); break;
        case 2: sum += copy_pieces<GATHER, u16>(tile, begin, end, launch.seed); break;
        default: sum += copy_pieces<GATHER, u8>(tile, begin, end, launch.seed);
      }
    }
  }

  // The host adds the blocks' sums, so there is nothing to zero first and nothing to copy after.
  sum = warp_sum(sum);
  if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32] = sum;
  __syncthreads();
  if (threadIdx.x < 32) {
    sum = warp_sum(threadIdx.x < THREADS / 32 ? warp_sums[threadIdx.x] : 0);
    if (threadIdx.x == 0) launch.sums[blockIdx.x] = sum;
  }
}

extern "C" __global__ __launch_bounds__(THREADS, 2) void gather(const __grid_constant__ Launch launch) {
  copy<true>(launch);
}

extern "C" __global__ __launch_bounds__(THREADS, 2) void scatter(const __grid_constant__ Launch launch) {
  copy<false>(launch);
}
