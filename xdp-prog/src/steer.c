// Steers RoCE frames for the device's own addresses to the AF_XDP socket of the queue on which
// they arrived. Everything else goes to the kernel.
//
// The few kernel definitions are stable ABI, and are spelled out so that building needs clang and
// no headers.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;

#define SECTION(name) __attribute__((section(name), used))
#define INLINE static inline __attribute__((always_inline))

#if __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
#define BIG_ENDIAN_16(value) __builtin_bswap16(value)
#else
#define BIG_ENDIAN_16(value) (value)
#endif

enum { XDP_PASS = 2 };
enum { BPF_MAP_TYPE_HASH = 1, BPF_MAP_TYPE_XSKMAP = 17 };

struct xdp_md {
	u32 data, data_end, data_meta, ingress_ifindex, rx_queue_index;
};

static void *(*const bpf_map_lookup_elem)(void *map, const void *key) = (void *)1;
static long (*const bpf_redirect_map)(void *map, unsigned long key, unsigned long flags) = (void *)51;
static long (*const bpf_xdp_load_bytes)(struct xdp_md *context, u32 offset, void *to, u32 bytes) = (void *)189;

enum { MACS_BYTES = 12, ETHERNET_BYTES = 14, TAG_BYTES = 4, IPV4_BYTES = 20, IPV6_BYTES = 40, UDP_BYTES = 8 };
enum { TYPE_IPV4 = 0x0800, TYPE_VLAN = 0x8100, TYPE_IPV6 = 0x86dd, TYPE_ROCE_V1 = 0x8915 };
enum { IPV4_WITHOUT_OPTIONS = 0x45, IPV4_FRAGMENT_BITS = 0x3fff, PROTOCOL_UDP = 17, VLAN_ID_BITS = 0x0fff };

// `address::Key` on the Rust side. An IPv4 address is in its IPv6-mapped form, as in a GID.
struct destination {
	u16 address[8];
	u16 vlan; // host order; 0 without a tag
};

// A map's attributes are read from its type information, where a number is an array's length.
struct {
	int (*type)[BPF_MAP_TYPE_HASH];
	int (*max_entries)[1]; // set by the loader
	struct destination *key;
	u8 *value;
} destinations SECTION(".maps");

struct {
	int (*type)[BPF_MAP_TYPE_XSKMAP];
	int (*max_entries)[1]; // set by the loader
	u32 *key;
	u32 *value;
} sockets SECTION(".maps");

// Host order; set by the loader.
const volatile u16 udp_port = 4791;

INLINE u16 field_16(const u8 *at)
{
	u16 value = *(const u16 *)at;

	// Keeps the compiler from merging two reads into one at a variable offset, for which the verifier
	// would want CAP_PERFMON.
	asm volatile("" : "+r"(value));
	return BIG_ENDIAN_16(value);
}

// How headers are read. A pointer is quickest, but on Linux 6.1 the verifier lets only CAP_PERFMON
// compare packet pointers. The helper also reaches beyond a frame's first buffer.
enum access { BY_POINTER = 1, BY_HELPER = 2 };

// Copies from the frame, unless that is too short. Without CAP_PERFMON, `to` must be initialised.
INLINE int load(struct xdp_md *context, enum access access, u32 offset, u8 *to, u32 bytes)
{
	if (access & BY_POINTER) {
		const u8 *from = (const u8 *)(long)context->data + offset;

		if (from + bytes <= (const u8 *)(long)context->data_end) {
			__builtin_memcpy(__builtin_assume_aligned(to, 2), __builtin_assume_aligned(from, 2), bytes);
			return 1;
		}
	}
	return access & BY_HELPER && bpf_xdp_load_bytes(context, offset, to, bytes) == 0;
}

// Fills in the destination address if a RoCE packet of this ethertype starts at `offset`.
INLINE int is_roce(struct xdp_md *context, enum access access, u32 offset, u16 type, struct destination *to)
{
	_Alignas(8) u8 header[IPV6_BYTES + UDP_BYTES] = {};

	if (type == TYPE_IPV4) {
		if (!load(context, access, offset, header, IPV4_BYTES + UDP_BYTES))
			return 0;
		if (header[0] != IPV4_WITHOUT_OPTIONS || field_16(header + 6) & IPV4_FRAGMENT_BITS)
			return 0;
		to->address[5] = 0xffff;
		__builtin_memcpy(&to->address[6], header + 16, 4);
		return header[9] == PROTOCOL_UDP && field_16(header + IPV4_BYTES + 2) == udp_port;
	}

	// RoCEv1's global route header has the layout of an IPv6 header.
	if (type != TYPE_IPV6 && type != TYPE_ROCE_V1)
		return 0;
	if (!load(context, access, offset, header, IPV6_BYTES + UDP_BYTES))
		return 0;
	__builtin_memcpy(to->address, header + 24, 16);
	return type == TYPE_ROCE_V1 || (header[6] == PROTOCOL_UDP && field_16(header + IPV6_BYTES + 2) == udp_port);
}

INLINE int steer(struct xdp_md *context, enum access access)
{
	_Alignas(8) u8 types[2 + TAG_BYTES] = {};
	_Alignas(8) struct destination to = {};
	u32 offset = ETHERNET_BYTES;

	if (!load(context, access, MACS_BYTES, types, sizeof types))
		return XDP_PASS;

	u16 type = field_16(types);

	if (type == TYPE_VLAN) {
		to.vlan = field_16(types + 2) & VLAN_ID_BITS;
		type = field_16(types + TAG_BYTES);
		offset += TAG_BYTES;
	}
	if (!is_roce(context, access, offset, type, &to) || !bpf_map_lookup_elem(&destinations, &to))
		return XDP_PASS;
	return bpf_redirect_map(&sockets, context->rx_queue_index, XDP_PASS);
}

// The loader tries these in order. Drivers take the first two at any MTU; such programs, and the helper,
// came with Linux 5.18.
SECTION("xdp.frags") int xroce_frags(struct xdp_md *context)
{
	return steer(context, BY_POINTER | BY_HELPER);
}

SECTION("xdp.frags") int xroce_helper(struct xdp_md *context)
{
	return steer(context, BY_HELPER);
}

SECTION("xdp") int xroce(struct xdp_md *context)
{
	return steer(context, BY_POINTER);
}

char _license[] SECTION("license") = "Dual MIT/GPL";
