/* Questions to librdmacm about all that comes before a connection: ids, options, binding and resolving. */
#include "questions_cm.h"

#include <net/if_arp.h>
#include <net/route.h>
#include <sys/ioctl.h>

#define PLAIN_PEER "198.19.255.2"
#define UNROUTED_ADDRESS "198.19.254.1"

static struct sockaddr_storage unspecified, foreign_family = { AF_UNIX };

/* Lets a question put the host back as it was, however `ask` ends. */
static void ask_in_child(void (*ask)(void))
{
	int status;

	if (fork() == 0) {
		alarm(QUESTION_SECONDS / 2);
		ask();
		_exit(0);
	}
	wait(&status);
	if (status)
		SAY("dies");
}

QUESTION(id_port_spaces)
{
	struct rdma_cm_id *id;

	SAY_FIELD(*new_id(), qp_type);
	SAY_FIELD(*id_on(&active, RDMA_PS_UDP), qp_type);
	SAY_ERRNO(rdma_create_id(active, &id, NULL, 0));
	SAY_ERRNO(rdma_create_id(active, &id, NULL, 0x107));
}

QUESTION(id_port_spaces_of_infiniband)
{
	struct rdma_cm_id *id;

	SAY_ERRNO(rdma_create_id(NULL, &id, NULL, RDMA_PS_IB));
	SAY_ERRNO(rdma_create_id(NULL, &id, NULL, RDMA_PS_IPOIB));
}

QUESTION(id_fields_at_each_step)
{
	struct rdma_cm_id *id = new_id();

	say_id(id);
	say_id(bound(id, own_address));
	say_address("peer", rdma_get_peer_addr(id));
	say_id(resolved(new_id(), own_address, UNUSED_PORT));
	say_id(routed(id, own_address, UNUSED_PORT));
	SAY("peer_port=%d", ntohs(rdma_get_dst_port(id)));
	struct ibv_context **listed = rdma_get_devices(NULL);
	while (*listed && *listed != id->verbs)
		listed++;
	SAY_WHETHER("listed", *listed);
}

QUESTION(id_gids_and_path)
{
	struct rdma_cm_id *id = routed(new_id(), own_address, UNUSED_PORT);
	struct ibv_sa_path_rec path = *id->route.path_rec;

	say_host("sgid", AF_INET6, &id->route.addr.addr.ibaddr.sgid);
	say_host("dgid", AF_INET6, &id->route.addr.addr.ibaddr.dgid);
	say_host("path", AF_INET6, &path.dgid);
	SAY("pkey=%x", path.pkey);
	SAY("mtu=%d hop_limit=%d reversible=%d", path.mtu, path.hop_limit, path.reversible);
	SAY("selectors=%d,%d,%d", path.mtu_selector, path.rate_selector, path.packet_life_time_selector);
}

QUESTION(bind_bad_arguments)
{
	struct rdma_cm_id *id = new_id();

	SAY_ERRNO(rdma_bind_addr(id, (struct sockaddr *)&unspecified));
	SAY_ERRNO(rdma_bind_addr(id, (struct sockaddr *)&foreign_family));
	SAY_ERRNO(rdma_bind_addr(id, at("fe80::1", 0)));
	SAY_ERRNO(rdma_bind_addr(id, at(own_address, 0)));
	SAY_ERRNO(rdma_bind_addr(id, at(own_address, 0)));
}

QUESTION(bind_without_a_device)
{
	SAY_ERRNO(rdma_bind_addr(new_id(), at(PLAIN_ADDRESS, 0)));
	SAY_ERRNO(rdma_bind_addr(new_id(), at(UNROUTED_ADDRESS, 0)));
	SAY_ERRNO(rdma_bind_addr(new_id(), at("2001:db8:ffff::1", 0)));
}

static void say_second_bind(struct rdma_cm_id *first, const char *address, struct rdma_cm_id *second, const char *other)
{
	SAY_ERRNO(rdma_bind_addr(second, at(other, port_of(bound(first, address)))));
}

static struct rdma_cm_id *id_with(int option, int value)
{
	struct rdma_cm_id *id = new_id();

	NEED(!set_flag(id, option, value));
	return id;
}

QUESTION(bind_a_taken_port)
{
	struct rdma_cm_id *first = new_id(), *second = new_id();

	say_second_bind(new_id(), "0.0.0.0", new_id(), own_address);
	say_second_bind(new_id(), own_address, new_id(), "0.0.0.0");
	say_second_bind(new_id(), own_address, id_on(&active, RDMA_PS_UDP), own_address);
	say_second_bind(first, own_address, second, own_address);
	int port = port_of(first);
	rdma_destroy_id(first);
	SAY_ERRNO(rdma_bind_addr(second, at(own_address, port)));
}

QUESTION(bind_a_port_taken_on_loopback)
{
	say_second_bind(new_id(), "127.0.0.1", new_id(), own_address);
	say_second_bind(new_id(), own_address, new_id(), "127.0.0.1");
	say_second_bind(new_id(), "127.0.0.1", new_id(), "127.0.0.2");
}

QUESTION(bind_with_reuse)
{
	enum { REUSE = RDMA_OPTION_ID_REUSEADDR };
	struct rdma_cm_id *first = id_with(REUSE, 1), *second = id_with(REUSE, 1);

	say_second_bind(id_with(REUSE, 1), own_address, new_id(), own_address);
	say_second_bind(new_id(), own_address, id_with(REUSE, 1), own_address);
	say_second_bind(first, own_address, second, own_address);
	SAY_ERRNO(rdma_listen(first, 1));
	rdma_destroy_id(second);
	SAY_ERRNO(rdma_listen(first, 1));
	SAY_ERRNO(rdma_bind_addr(id_with(REUSE, 1), at(own_address, port_of(first))));
}

QUESTION(bind_both_families)
{
	enum { ONLY = RDMA_OPTION_ID_AFONLY };

	say_second_bind(new_id(), "::", new_id(), "0.0.0.0");
	say_second_bind(id_with(ONLY, 1), "::", new_id(), "0.0.0.0");
	say_second_bind(new_id(), own_address, id_with(ONLY, 1), "::");
	say_second_bind(id_with(ONLY, 1), "::", id_with(ONLY, 0), "0.0.0.0");
}

static void ask_ipv6_listener(void)
{
	listen_on("::", RDMA_PS_TCP, 1);
	SAY_ERRNO(rdma_bind_addr(new_id(), at("0.0.0.0", port_of(listener))));
	NEED(!rdma_connect(with_qp(routed(new_id(), own_address, port_of(listener))), NULL));
	say_event_of_either_side();
	say_address("local", rdma_get_local_addr(last.id));
	say_second_bind(id_with(RDMA_OPTION_ID_AFONLY, 0), "::", new_id(), "0.0.0.0");
}

QUESTION(listen_on_the_ipv6_wildcard)
{
	ask_ipv6_listener();
}

QUESTION(listen_under_bindv6only)
{
	char before;
	int setting = open("/proc/sys/net/ipv6/bindv6only", O_RDWR);

	NEED(read(setting, &before, 1) == 1 && pwrite(setting, "1", 1, 0) == 1);
	ask_in_child(ask_ipv6_listener);
	NEED(pwrite(setting, &before, 1, 0) == 1);
}

static void ask_listener(const char *address)
{
	listen_on(address, RDMA_PS_TCP, 1);
	say_id(listener);
	client = with_qp(routed(new_id(), own_address, port_of(listener)));
	request(NULL);
	say_id(server);
	establish(NULL);
}

QUESTION(listen_on_the_wildcard)
{
	ask_listener("0.0.0.0");
}

QUESTION(listen_on_loopback)
{
	ask_listener("127.0.0.1");
}

QUESTION(listen_in_each_state)
{
	struct rdma_cm_id *id = new_id();

	SAY_ERRNO(rdma_listen(id, -1));
	say_id(id);
	SAY_ERRNO(rdma_listen(id, 1));
	SAY_ERRNO(rdma_listen(resolved(new_id(), own_address, UNUSED_PORT), 1));
	SAY_ERRNO(rdma_resolve_addr(id, NULL, at(own_address, UNUSED_PORT), PATIENCE_MS));
}

QUESTION(option_sizes_and_names)
{
	struct rdma_cm_id *id = new_id();
	long long zero = 0;

	for (int name = RDMA_OPTION_ID_TOS; name <= RDMA_OPTION_ID_ACK_TIMEOUT + 1; name++)
		for (int size = 1; size <= 4; size *= 4)
			SAY_ERRNO(rdma_set_option(id, RDMA_OPTION_ID, name, &zero, size));
	SAY_ERRNO(rdma_set_option(id, 2, 0, &zero, 1));
	SAY_ERRNO(rdma_set_option(id, RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, &zero, sizeof(zero)));
}

QUESTION(option_timing)
{
	listen_on(own_address, RDMA_PS_TCP, 1);
	struct rdma_cm_id *ids[] = { bound(new_id(), own_address), listener, routed(new_id(), own_address, UNUSED_PORT) };

	for (int index = 0; index < 3; index++) {
		SAY_ERRNO(set_flag(ids[index], RDMA_OPTION_ID_REUSEADDR, 1));
		SAY_ERRNO(set_flag(ids[index], RDMA_OPTION_ID_REUSEADDR, 0));
		SAY_ERRNO(set_flag(ids[index], RDMA_OPTION_ID_AFONLY, 1));
		SAY_ERRNO(set_byte(ids[index], RDMA_OPTION_ID_TOS, 32));
	}
}

QUESTION(option_ack_timeout_out_of_place)
{
	SAY_ERRNO(set_byte(id_on(&active, RDMA_PS_UDP), RDMA_OPTION_ID_ACK_TIMEOUT, 14));
	SAY_ERRNO(set_byte(new_id(), RDMA_OPTION_ID_ACK_TIMEOUT, 32));
}

static void say_resolution(struct rdma_cm_id *id, struct sockaddr *source, struct sockaddr *destination)
{
	say_outcome(rdma_resolve_addr(id, source, destination, PATIENCE_MS / 2), active);
}

QUESTION(resolve_bad_arguments)
{
	say_resolution(new_id(), NULL, (struct sockaddr *)&unspecified);
	say_resolution(new_id(), NULL, (struct sockaddr *)&foreign_family);
	say_resolution(new_id(), (struct sockaddr *)&foreign_family, at(own_address, 1));
	say_resolution(new_id(), at("::", 0), at(own_address, 1));
	say_resolution(bound(new_id(), own_address), NULL, at("2001:db8:ffff::1", 1));
}

QUESTION(resolve_from_a_zeroed_source)
{
	say_resolution(new_id(), (struct sockaddr *)&unspecified, at(own_address, 1));
}

QUESTION(resolve_from_a_source)
{
	const char *sources[] = { own_address, "0.0.0.0", PLAIN_ADDRESS, UNROUTED_ADDRESS };

	for (int index = 0; index < 4; index++) {
		struct rdma_cm_id *id = new_id();
		say_resolution(id, at(sources[index], UNUSED_PORT + index), at(own_address, 1));
		say_address("local", rdma_get_local_addr(id));
		SAY("port=%d", port_of(id));
	}
	struct rdma_cm_id *id = bound(new_id(), own_address);
	int port = port_of(id);
	say_resolution(id, at(PLAIN_ADDRESS, UNUSED_PORT), at(own_address, 1));
	SAY_WHETHER("keeps_port", port_of(id) == port);
}

QUESTION(resolve_in_each_state)
{
	struct rdma_cm_id *id = bound(new_id(), own_address);

	SAY_ERRNO(rdma_resolve_route(id, PATIENCE_MS));
	say_resolution(resolved(id, own_address, 1), NULL, at(own_address, 1));
	say_outcome(rdma_resolve_route(id, PATIENCE_MS), active);
	say_outcome(rdma_resolve_route(id, PATIENCE_MS), active);
	say_resolution(id, NULL, at(own_address, 1));
}

QUESTION(resolve_a_route_in_no_time)
{
	say_outcome(rdma_resolve_route(resolved(new_id(), own_address, 1), 0), active);
}

QUESTION(resolve_loopback_and_wildcard)
{
	const char *destinations[] = { "127.0.0.1", "0.0.0.0", "::1" };

	for (int index = 0; index < 3; index++) {
		struct rdma_cm_id *id = new_id();
		say_resolution(id, NULL, at(destinations[index], 1));
		SAY_WHETHER("device", id->verbs);
		say_address("local", rdma_get_local_addr(id));
		say_address("peer", rdma_get_peer_addr(id));
	}
}

QUESTION(route_to_loopback)
{
	say_outcome(rdma_resolve_route(resolved(new_id(), "127.0.0.1", 1), PATIENCE_MS), active);
}

QUESTION(resolve_without_a_route)
{
	struct rdma_cm_id *id = new_id();

	say_resolution(id, NULL, at(UNROUTED_ADDRESS, 1));
	say_resolution(id, NULL, at(own_address, 1));
	say_resolution(new_id(), NULL, at("2001:db8:ffff::1", 1));
}

QUESTION(resolve_an_absent_host)
{
	struct sockaddr host = absent_host();
	struct rdma_cm_id *id = new_id();

	say_outcome(rdma_resolve_addr(id, NULL, &host, 100), active);
	SAY_WHETHER("device", id->verbs);
	say_resolution(id, NULL, at(own_address, 1));
	NEED(!rdma_resolve_addr(id = new_id(), NULL, &host, 2 * PATIENCE_MS));
	SAY_WHETHER("peer_port", rdma_get_dst_port(id));
	SAY_ERRNO(rdma_destroy_id(id));
}

static void ask_for_plain_addresses(void)
{
	say_resolution(new_id(), NULL, at(PLAIN_ADDRESS, 1));
	say_resolution(new_id(), NULL, at(PLAIN_PEER, 1));
}

/* The device has a wider route to the same peer, which must lose. */
QUESTION(resolve_behind_another_interface)
{
	int control = socket(AF_INET, SOCK_DGRAM, 0);
	struct arpreq neighbour = { *at(PLAIN_PEER, 0), { ARPHRD_ETHER, { 2, 0, 0, 0, 0, 2 } }, ATF_COM | ATF_PERM,
				    .arp_dev = "plain" };
	struct rtentry route = { .rt_dst = *at("198.19.128.0", 0), .rt_genmask = *at("255.255.128.0", 0),
				 .rt_gateway = absent_host(), .rt_flags = RTF_UP | RTF_GATEWAY };

	NEED(!ioctl(control, SIOCSARP, &neighbour) && !ioctl(control, SIOCADDRT, &route));
	ask_in_child(ask_for_plain_addresses);
	NEED(!ioctl(control, SIOCDELRT, &route) && !ioctl(control, SIOCDARP, &neighbour));
}

#define HINTS(...) (&(struct rdma_addrinfo){ __VA_ARGS__ })

static struct rdma_addrinfo *say_lookup(const char *node, const char *service, struct rdma_addrinfo *hints)
{
	struct rdma_addrinfo *found;
	int code = rdma_getaddrinfo(node, service, hints, &found);

	if (code) {
		SAY("%d", code);
		return NULL;
	}
	SAY("flags=%d family=%d type=%d", found->ai_flags, found->ai_family, found->ai_qp_type);
	SAY("space=%#x lengths=%d,%d", found->ai_port_space, found->ai_src_len, found->ai_dst_len);
	say_address("from", found->ai_src_addr);
	say_address("to", found->ai_dst_addr);
	return found;
}

QUESTION(addrinfo_of_names)
{
	say_lookup(own_address, "7471", NULL);
	say_lookup(NULL, "7471", HINTS(RAI_PASSIVE, AF_INET, .ai_port_space = RDMA_PS_UDP));
	say_lookup("2001:db8::1", NULL, HINTS(.ai_qp_type = IBV_QPT_UD));
}

QUESTION(addrinfo_keeps_of_the_hints)
{
	struct sockaddr *own = at(own_address, 7471), *other = at(PLAIN_PEER, 7471);

	say_lookup(PLAIN_PEER, "1", HINTS(RAI_NUMERICHOST | RAI_NOROUTE, .ai_src_addr = own, .ai_src_len = 16));
	say_lookup(own_address, "1", HINTS(RAI_PASSIVE | RAI_NUMERICHOST, .ai_dst_addr = other, .ai_dst_len = 16));
	say_lookup(NULL, NULL, HINTS(RAI_NOROUTE, .ai_dst_addr = other, .ai_dst_len = 16));
}

QUESTION(addrinfo_failures)
{
	struct rdma_addrinfo *found;

	SAY_ERRNO(rdma_getaddrinfo(NULL, NULL, NULL, &found));
	say_lookup("no address", "1", HINTS(RAI_NUMERICHOST));
	say_lookup(own_address, "1", HINTS(RAI_NUMERICHOST, AF_INET6));
	say_lookup(own_address, "1", HINTS(.ai_qp_type = IBV_QPT_RC, .ai_port_space = RDMA_PS_UDP));
}

static struct rdma_cm_id *say_endpoint(const char *node, int flags, struct ibv_qp_init_attr *shape)
{
	struct rdma_addrinfo *found;
	struct rdma_cm_id *id = NULL;

	NEED(!rdma_getaddrinfo(node, "7471", HINTS(flags, .ai_port_space = RDMA_PS_TCP), &found));
	SAY_ERRNO(rdma_create_ep(&id, found, NULL, shape));
	rdma_freeaddrinfo(found);
	if (id) {
		SAY_WHETHER("qp", id->qp);
		say_type(id->event);
		SAY("type=%d", shape->qp_type);
	}
	return id;
}

QUESTION(endpoints)
{
	struct ibv_qp_init_attr shape = shape_of(0);
	struct rdma_cm_id *id = say_endpoint(own_address, RAI_PASSIVE, &shape);

	say_endpoint(own_address, RAI_PASSIVE, &shape);
	say_endpoint(UNROUTED_ADDRESS, 0, &shape);
	NEED(id && !rdma_listen(id, 1) && (client = say_endpoint(own_address, 0, &shape)));
	NEED((active = rdma_create_event_channel()) && !rdma_migrate_id(client, active) && !rdma_connect(client, NULL));
	SAY_ERRNO(rdma_get_request(client, &server));
	NEED(!rdma_get_request(id, &server));
	say_type(server->event);
	say_state(server->qp);
	SAY_WHETHER("own_channel", server->channel != id->channel);
	rdma_destroy_ep(server);
	say_event(active);
}
