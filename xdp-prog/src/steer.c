// Steers RoCE frames for the device's own addresses to the AF_XDP socket of the queue on which
// they arrived, and drops those that claim to come from this host. Everything else goes to the kernel.
//
// The few kernel definitions are stable ABI, and are spelled out so that building needs clang and
// no headers.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define SECTION(name) __attribute__((section(name), used))
#define INLINE static inline __attribute__((always_inline))

#if __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
#define BIG_ENDIAN_16(value) __builtin_bswap16(value)
#else
#define BIG_ENDIAN_16(value) (value)
#endif

enum { XDP_DROP = 1, XDP_PASS = 2, XDP_REDIRECT = 4 };
enum { BPF_MAP_TYPE_HASH = 1, BPF_MAP_TYPE_ARRAY = 2, BPF_MAP_TYPE_XSKMAP = 17, BPF_F_NO_PREALLOC = 1 };

struct xdp_md {
	u32 data, data_end, data_meta, ingress_ifindex, rx_queue_index;
};

static void *(*const bpf_map_lookup_elem)(void *map, const void *key) = (void *)1;
static long (*const bpf_xdp_adjust_head)(struct xdp_md *context, int delta) = (void *)44;
static long (*const bpf_redirect_map)(void *map, unsigned long key, unsigned long flags) = (void *)51;
static long (*const bpf_xdp_load_bytes)(struct xdp_md *context, u32 offset, void *to, u32 bytes) = (void *)189;
static long (*const bpf_xdp_store_bytes)(struct xdp_md *context, u32 offset, void *from, u32 bytes) = (void *)190;
// No helper has this number: `metadata.rs` puts the kernel's function in its place.
static int (*const bpf_xdp_metadata_rx_vlan_tag)(struct xdp_md *context, u16 *type, u16 *control) = (void *)0x7a6;

enum { MACS_BYTES = 12, ETHERNET_BYTES = 14, TAG_BYTES = 4, IPV4_BYTES = 20, IPV6_BYTES = 40, UDP_BYTES = 8 };
enum { TYPE_IPV4 = 0x0800, TYPE_VLAN = 0x8100, TYPE_IPV6 = 0x86dd, TYPE_ROCE_V1 = 0x8915 };
enum { IPV4_WITHOUT_OPTIONS = 0x45, IPV4_FRAGMENT_BITS = 0x3fff, PROTOCOL_UDP = 17, VLAN_ID_BITS = 0x0fff };

// An IPv4 address is in its IPv6-mapped form, as in a GID.
struct address {
	u16 words[8];
};

struct destination {
	struct address address;
	u16 vlan; // host order; 0 without a tag
};

enum refusal { FORGED_SOURCE, NO_GID, UNBOUND_QUEUE, REFUSALS };

// A map's attributes are read from its type information, where a number is an array's length.
struct {
	int (*type)[BPF_MAP_TYPE_HASH];
	int (*max_entries)[1]; // set by the loader
	struct destination *key;
	u8 *value;
} destinations SECTION(".maps");

struct {
	int (*type)[BPF_MAP_TYPE_HASH];
	int (*max_entries)[1]; // set by the loader
	int (*map_flags)[BPF_F_NO_PREALLOC];
	struct address *key;
	u8 *value;
} host_addresses SECTION(".maps");

struct {
	int (*type)[BPF_MAP_TYPE_ARRAY];
	int (*max_entries)[REFUSALS];
	u32 *key;
	u64 *value;
} refusals SECTION(".maps");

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
// compare packet pointers. The helper also reaches beyond a frame's first buffer. A tag that the
// NIC has stripped is only in the driver's metadata.
enum access { BY_POINTER = 1, BY_HELPER = 2, BY_METADATA = 4 };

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

// Fills in the addresses if a RoCE packet of this ethertype starts at `offset`.
INLINE int is_roce(struct xdp_md *context, enum access access, u32 offset, u16 type, struct address *from,
		   struct address *to)
{
	_Alignas(8) u8 header[IPV6_BYTES + UDP_BYTES] = {};

	if (type == TYPE_IPV4) {
		if (!load(context, access, offset, header, IPV4_BYTES + UDP_BYTES))
			return 0;
		if (header[0] != IPV4_WITHOUT_OPTIONS || field_16(header + 6) & IPV4_FRAGMENT_BITS)
			return 0;
		from->words[5] = to->words[5] = 0xffff;
		__builtin_memcpy(&from->words[6], header + 12, 4);
		__builtin_memcpy(&to->words[6], header + 16, 4);
		return header[9] == PROTOCOL_UDP && field_16(header + IPV4_BYTES + 2) == udp_port;
	}

	// RoCEv1's global route header has the layout of an IPv6 header.
	if (type != TYPE_IPV6 && type != TYPE_ROCE_V1)
		return 0;
	if (!load(context, access, offset, header, IPV6_BYTES + UDP_BYTES))
		return 0;
	__builtin_memcpy(from, header + 8, 16);
	__builtin_memcpy(to, header + 24, 16);
	return type == TYPE_ROCE_V1 || (header[6] == PROTOCOL_UDP && field_16(header + IPV6_BYTES + 2) == udp_port);
}

// 127.0.0.0/8 or ::1.
INLINE int is_loopback(const struct address *address)
{
	const u16 *words = address->words;

	if (words[0] | words[1] | words[2] | words[3] | words[4])
		return 0;
	if (words[5] == 0xffff)
		return BIG_ENDIAN_16(words[6]) >> 8 == 127;
	return !(words[5] | words[6]) && BIG_ENDIAN_16(words[7]) == 1;
}

INLINE int refuse(u32 refusal, int verdict)
{
	u64 *count = bpf_map_lookup_elem(&refusals, &refusal);

	if (count)
		__sync_fetch_and_add(count, 1);
	return verdict;
}

// Puts a stripped tag back, so that a socket always gets the frame that was on the wire.
INLINE int restore_tag(struct xdp_md *context, u16 control)
{
	_Alignas(8) u16 front[(MACS_BYTES + TAG_BYTES) / 2] = {};

	front[MACS_BYTES / 2] = BIG_ENDIAN_16(TYPE_VLAN);
	front[MACS_BYTES / 2 + 1] = BIG_ENDIAN_16(control);
	return bpf_xdp_load_bytes(context, 0, front, MACS_BYTES) == 0 && bpf_xdp_adjust_head(context, -TAG_BYTES) == 0 &&
	       bpf_xdp_store_bytes(context, 0, front, sizeof front) == 0;
}

INLINE int steer(struct xdp_md *context, enum access access)
{
	_Alignas(8) u8 types[2 + TAG_BYTES] = {};
	_Alignas(8) struct destination to = {};
	_Alignas(8) struct address from = {};
	u32 offset = ETHERNET_BYTES;
	u16 stripped_type = 0, stripped_control = 0;

	if (!load(context, access, MACS_BYTES, types, sizeof types))
		return XDP_PASS;

	u16 type = field_16(types);

	if (type == TYPE_VLAN) {
		to.vlan = field_16(types + 2) & VLAN_ID_BITS;
		type = field_16(types + TAG_BYTES);
		offset += TAG_BYTES;
	}
	if (!is_roce(context, access, offset, type, &from, &to.address))
		return XDP_PASS;

	int is_stripped = access & BY_METADATA && !bpf_xdp_metadata_rx_vlan_tag(context, &stripped_type, &stripped_control);

	if (is_stripped) {
		// An 802.1ad tag, or the outer one of two.
		if (stripped_type != BIG_ENDIAN_16(TYPE_VLAN) || offset != ETHERNET_BYTES)
			return XDP_PASS;
		to.vlan = stripped_control & VLAN_ID_BITS;
	}
	// It may be for a guest behind a bridge, which has the same address on another VLAN.
	if (!bpf_map_lookup_elem(&destinations, &to))
		return bpf_map_lookup_elem(&host_addresses, &to.address) ? refuse(NO_GID, XDP_PASS) : XDP_PASS;
	if (is_loopback(&from) || bpf_map_lookup_elem(&host_addresses, &from))
		return refuse(FORGED_SOURCE, XDP_DROP);
	if (bpf_redirect_map(&sockets, context->rx_queue_index, XDP_PASS) != XDP_REDIRECT)
		return refuse(UNBOUND_QUEUE, XDP_PASS);
	return !is_stripped || restore_tag(context, stripped_control) ? XDP_REDIRECT : XDP_DROP;
}

// The loader tries these in order. The first needs Linux 6.8 and a driver that gives tags. Drivers take all
// but the last at any MTU; such programs, and the helper, came with Linux 5.18.
SECTION("xdp.frags") int xroce_metadata(struct xdp_md *context)
{
	return steer(context, BY_POINTER | BY_HELPER | BY_METADATA);
}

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
