// Binding, resolving and options.

static const char *address_name(const struct sockaddr_in *address)
{
	in_addr_t ip = address->sin_addr.s_addr;
	const char *name = ip == own.s_addr ? "own" : inet_ntoa(address->sin_addr);
	return address->sin_family ? text("%s %s a port", name, address->sin_port ? "with" : "without") : "none";
}

static void show_id(const char *name, struct rdma_cm_id *id)
{
	say(name, text("from %s, to %s, device %d, domain %d, port %d, P_Key %x, context %d, paths %d",
		address_name(&id->route.addr.src_sin), address_name(&id->route.addr.dst_sin), !!id->verbs, !!id->pd,
		id->port_num, id->route.addr.addr.ibaddr.pkey, id->context == pattern, id->route.num_paths));
	const struct ibv_sa_path_rec *path = id->route.path_rec;
	if (id->route.num_paths)
		say(text("%s, path", name), text("MTU %d, rate %d, lifetime %d, SL %d, P_Key %x, reversible %d, looped %d",
			path->mtu, path->rate, path->packet_life_time, path->sl, path->pkey, path->reversible,
			path->dlid == path->slid && !memcmp(&path->dgid, &path->sgid, sizeof path->sgid)));
}

static int set_flag(struct rdma_cm_id *id, int option, int value)
{
	return rdma_set_option(id, RDMA_OPTION_ID, option, &value, sizeof value);
}

static struct rdma_cm_id *reusing(void)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
	MUST(!set_flag(id, RDMA_OPTION_ID_REUSEADDR, 1));
	return id;
}

static void binding(void)
{
	const enum rdma_port_space tcp = RDMA_PS_TCP;
	show_id("new", new_id(tcp));
	show_id("own address", bound(tcp, own));
	show_id("wildcard", bound(tcp, any));
	called("foreign address", rdma_bind_addr(new_id(tcp), AT(absent, 0)));
	called("unknown family", rdma_bind_addr(new_id(tcp), &(struct sockaddr){.sa_family = AF_UNIX}));
	called("privileged port", rdma_bind_addr(new_id(tcp), AT(own, htons(80))));
	struct rdma_cm_id *id = new_id(tcp);
	called("listen unbound", rdma_listen(id, 0));
	show_id("listening unbound", id);

	for (int i = 0; i < 4; i++) {
		id = bound(tcp, i & 2 ? any : own);
		called(text("port in use by %s, for %s", i & 2 ? "wildcard" : "own", i & 1 ? "wildcard" : "own"),
			rdma_bind_addr(new_id(tcp), AT(i & 1 ? any : own, rdma_get_src_port(id))));
	}
	uint16_t port = rdma_get_src_port(id);
	called("port of the other space", rdma_bind_addr(new_id(RDMA_PS_UDP), AT(own, port)));
	destroy(id);
	called("freed port", rdma_bind_addr(new_id(tcp), AT(own, port)));
	called("reuse by one", rdma_bind_addr(reusing(), AT(own, port)));

	struct rdma_cm_id *first = reusing(), *second = reusing();
	MUST(!rdma_bind_addr(first, AT(own, 0)));
	port = rdma_get_src_port(first);
	called("reuse by both", rdma_bind_addr(second, AT(own, port)));
	called("listen on a shared port", rdma_listen(first, 1));
	destroy(second);
	called("listen on a port that is no longer shared", rdma_listen(first, 1));
	called("reuse of a listener's port", rdma_bind_addr(reusing(), AT(own, port)));
}

static void resolving(void)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
	called("unknown address", rdma_resolve_addr(id, NULL, AT(absent, htons(7000)), ABSENT_MS));
	hear("unknown address, event", id);
	called("second try", rdma_resolve_addr(id, NULL, AT(own, htons(7000)), PATIENCE_MS));
	hear("second try, event", id);
	show_id("address", id);
	called("route with no time", rdma_resolve_route(id, 0));
	called("route", rdma_resolve_route(id, PATIENCE_MS));
	hear("route, event", id);
	show_id("with a route", id);

	called("foreign source", rdma_resolve_addr(new_id(RDMA_PS_TCP), AT(absent, 0), AT(own, 0), PATIENCE_MS));
	called("no destination", rdma_resolve_addr(new_id(RDMA_PS_TCP), NULL, NULL, PATIENCE_MS));
	struct in_addr elsewhere = {inet_addr("198.51.100.1")};
	called("other network", rdma_resolve_addr(id_on(NULL, RDMA_PS_TCP), NULL, AT(elsewhere, 0), ABSENT_MS));

	// An identifier takes its waiting events with it, to another channel or when it is destroyed.
	struct rdma_cm_id *other = new_id(RDMA_PS_TCP);
	id = id_on(other->channel, RDMA_PS_TCP);
	MUST(!rdma_resolve_addr(id, NULL, AT(own, 0), PATIENCE_MS) && is_readable(id->channel->fd, PATIENCE_MS));
	called("migrate", rdma_migrate_id(id, new_channel()));
	hear_nothing("old channel", other);
	hear("new channel", id);
	MUST(!rdma_migrate_id(id, other->channel));
	MUST(!rdma_resolve_route(id, PATIENCE_MS) && is_readable(id->channel->fd, PATIENCE_MS));
	destroy(id);
	hear_nothing("destroyed with an event waiting", other);
	called("empty channel", rdma_get_cm_event(other->channel, &(struct rdma_cm_event *){0}));
}

static void options(void)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
	for (int option = 0; option <= RDMA_OPTION_ID_ACK_TIMEOUT + 1; option++)
		for (size_t len = 1; len <= 4; len += 3)
			called(text("%d of %zu bytes", option, len), rdma_set_option(id, RDMA_OPTION_ID, option, &(int){1}, len));
	called("unknown level", rdma_set_option(id, 9, 0, &(int){1}, 4));
	called("ACK timeout for UD", rdma_set_option(new_id(RDMA_PS_UDP), RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, pattern, 1));
	const int spaces[] = {RDMA_PS_IPOIB, RDMA_PS_IB, 7};
	for (size_t i = 0; i < COUNT(spaces); i++) {
		int result = rdma_create_id(NULL, &id, NULL, spaces[i]);
		called(text("port space %#x", spaces[i]), result);
		if (!result)
			keep(id);
	}
}
