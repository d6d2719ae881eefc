// Steers RoCE frames for the device's own addresses to the AF_XDP socket of the queue on which
// they arrived. Everything else goes to the kernel.
//
// Every packet offset is a compile-time constant: adding a register to a packet pointer would make
// the verifier ask for CAP_PERFMON. The few kernel definitions are stable ABI, and are spelled out
// so that building needs clang and no headers.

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

enum { ETHERNET_BYTES = 14, TAG_BYTES = 4, IPV4_BYTES = 20, IPV6_BYTES = 40, UDP_BYTES = 8 };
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

INLINE u16 raw_16(const u8 *at)
{
	return *(const u16 *)at;
}

INLINE u16 field_16(const u8 *at)
{
	return BIG_ENDIAN_16(raw_16(at));
}

// Fills in the destination address if a RoCE packet starts at `header`, just behind its ethertype.
INLINE int is_roce(const u8 *header, const u8 *end, struct destination *to)
{
	u16 type = field_16(header - 2);

	if (type == TYPE_IPV4) {
		if (header + IPV4_BYTES + UDP_BYTES > end || header[0] != IPV4_WITHOUT_OPTIONS)
			return 0;
		if (field_16(header + 6) & IPV4_FRAGMENT_BITS)
			return 0;
		if (header[9] != PROTOCOL_UDP || field_16(header + IPV4_BYTES + 2) != udp_port)
			return 0;
		to->address[5] = 0xffff;
		to->address[6] = raw_16(header + 16);
		to->address[7] = raw_16(header + 18);
		return 1;
	}

	// RoCEv1's global route header has the layout of an IPv6 header.
	if (header + IPV6_BYTES + UDP_BYTES > end)
		return 0;
	if (type == TYPE_IPV6) {
		if (header[6] != PROTOCOL_UDP || field_16(header + IPV6_BYTES + 2) != udp_port)
			return 0;
	} else if (type != TYPE_ROCE_V1) {
		return 0;
	}
#pragma unroll
	for (int i = 0; i < 8; i++)
		to->address[i] = raw_16(header + 24 + 2 * i);
	return 1;
}

INLINE int steer(struct xdp_md *context)
{
	const u8 *frame = (const u8 *)(long)context->data;
	const u8 *end = (const u8 *)(long)context->data_end;
	const u8 *header = frame + ETHERNET_BYTES;
	struct destination to = {};

	if (frame + ETHERNET_BYTES + TAG_BYTES > end)
		return XDP_PASS;
	if (field_16(header - 2) == TYPE_VLAN) {
		to.vlan = field_16(header) & VLAN_ID_BITS;
		header += TAG_BYTES;
	}
	// Keeps the compiler from turning the two cases into one variable offset.
	asm volatile("" : "+r"(header));

	if (!is_roce(header, end, &to) || !bpf_map_lookup_elem(&destinations, &to))
		return XDP_PASS;
	return bpf_redirect_map(&sockets, context->rx_queue_index, XDP_PASS);
}

// Drivers take this one at any MTU. Linux knows such programs from 5.18.
SECTION("xdp.frags") int xroce_frags(struct xdp_md *context)
{
	return steer(context);
}

SECTION("xdp") int xroce(struct xdp_md *context)
{
	return steer(context);
}

char _license[] SECTION("license") = "Dual MIT/GPL";
