// Handshakes that succeed, are refused or are abandoned, and the end of a connection.
#include <pthread.h>

static void show_qp(const char *name, struct rdma_cm_id *id, struct rdma_cm_id *peer)
{
	struct ibv_qp_attr a;
	MUST(!ibv_query_qp(id->qp, &a, IBV_QP_STATE, &(struct ibv_qp_init_attr){0}));
	say(name, text("%s, to its peer %d, access %d, MTU %d, serves %d, starts %d, timeout %d, retries %d and %d, RNR timer %d",
		state_names[a.qp_state], a.dest_qp_num == peer->qp->qp_num, a.qp_access_flags, a.path_mtu,
		a.max_dest_rd_atomic, a.max_rd_atomic, a.timeout, a.retry_cnt, a.rnr_retry, a.min_rnr_timer));
}

static void negotiate(const char *name, struct rdma_conn_param *asked, struct rdma_conn_param *granted, uint8_t timeout)
{
	struct rdma_cm_id *listener = listening(RDMA_PS_TCP), *client = with_qp(routed_to(listener));
	MUST(!timeout || !rdma_set_option(client, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &timeout, 1));
	MUST(!rdma_connect(client, asked));
	struct rdma_cm_id *server = with_qp(hear(text("%s, request", name), listener));
	called(text("%s, accept", name), rdma_accept(server, granted));
	hear(text("%s, client", name), client);
	hear(text("%s, server", name), server);
	show_qp(text("%s, client's QP", name), client, server);
	show_qp(text("%s, server's QP", name), server, client);
	destroy_all();
}

// The arguments are responder_resources, initiator_depth, flow_control, retry_count and rnr_retry_count.
#define PARAM(...) (&(struct rdma_conn_param){NULL, 0, __VA_ARGS__, 0, 0})

static void parameters(void)
{
	negotiate("defaults", NULL, NULL, 0);
	negotiate("zeros", PARAM(0, 0, 0, 0, 0), PARAM(0, 0, 0, 0, 0), 0);
	negotiate("distinct", PARAM(2, 4, 1, 5, 6), PARAM(4, 1, 1, 2, 3), 12);
	negotiate("largest", PARAM(255, 255, 255, 255, 255), PARAM(255, 255, 255, 255, 255), 0);
	negotiate("more granted", PARAM(0, 0, 0, 7, 7), PARAM(2, 4, 0, 7, 7), 0);
	negotiate("none granted", PARAM(2, 4, 0, 7, 7), PARAM(0, 0, 0, 7, 7), 0);

	struct rdma_cm_id *listener = listening(RDMA_PS_TCP), *client = routed_to(listener);
	called("connect with no QP", rdma_connect(client, NULL));
	called("connect serving too many", rdma_connect(client, PARAM(200, 1, 0, 7, 7)));
	called("connect starting too many", rdma_connect(client, PARAM(1, 200, 0, 7, 7)));
	struct rdma_cm_id *server = with_qp(requested(with_qp(client), listener));
	show_id("new identifier", server);
	called("second QP", rdma_create_qp(server, NULL, &(struct ibv_qp_init_attr){.qp_type = IBV_QPT_RC}));
	called("accept serving too many", rdma_accept(server, PARAM(200, 1, 0, 7, 7)));
	called("accept after that", rdma_accept(server, NULL));
	called("establish with a QP", rdma_establish(client));
}

static void private_data(void)
{
	struct rdma_cm_id *listener = listening(RDMA_PS_TCP), *client = routed_to(listener);
	called("connect with 57", rdma_connect(client, offer(57)));
	called("connect with 56", rdma_connect(client, offer(56)));
	struct rdma_cm_id *server = hear("request", listener);
	called("accept with 196", rdma_accept(server, offer(196)));
	hear("response", client);
	called("reject the response", rdma_reject(client, pattern, 5));
	hear("rejected response", listener);

	server = with_qp(requested(client = routed_to(listener), listener));
	called("accept with 197", rdma_accept(server, offer(197)));
	say("QP after 197", qp_state(server));
	hear("client after 197", client);

	server = requested(client = with_qp(routed_to(listener)), listener);
	called("reject with 149", rdma_reject(server, pattern, 149));
	called("reject with 148", rdma_reject(server, pattern, 148));
	hear("rejection", client);
	say("rejected QP", qp_state(client));
}

static void refusals(void)
{
	struct rdma_cm_id *client = with_qp(routed_to(bound(RDMA_PS_TCP, own)));
	MUST(!rdma_connect(client, NULL));
	hear("nobody listens", client);
	say("nobody listens, QP", qp_state(client));

	struct rdma_cm_id *listener = listening(RDMA_PS_TCP), *late = routed_to(listener);
	struct rdma_cm_id *taken = routed_to(listener), *server = requested(taken, listener);
	MUST(!rdma_connect(client = routed_to(listener), offer(0)) && is_readable(listener->channel->fd, PATIENCE_MS));
	destroy(listener);
	hear("listener destroyed, waiting request", client);
	called("listener destroyed, accept", rdma_accept(server, offer(0)));
	hear("listener destroyed, accepted request", taken);
	MUST(!rdma_connect(late, offer(0)));
	hear("listener destroyed, later request", late);
}

static void abandoning(void)
{
	struct rdma_cm_id *listener = listening(RDMA_PS_TCP), *client, *server;
	destroy(requested(client = routed_to(listener), listener));
	hear("server, before accepting", client);

	server = requested(client = routed_to(listener), listener);
	destroy(client);
	await_rej(server);
	hear_nothing("client, before the accept", server);
	called("client, before the accept, accept", rdma_accept(server, offer(0)));
	called("client, before the accept, reject", rdma_reject(server, NULL, 0));

	server = with_qp(requested(client = routed_to(listener), listener));
	MUST(!rdma_accept(server, NULL) && hear(NULL, client));
	destroy(client);
	hear("client, after the response", server);
	say("client, after the response, QP", qp_state(server));

	server = requested(client = routed_to(listener), listener);
	MUST(!rdma_accept(server, offer(0)) && hear(NULL, client));
	destroy(server);
	hear("server, after the response", client);
	called("server, after the response, establish", rdma_establish(client));

	server = requested(client = with_qp(routed_to(listener)), listener);
	MUST(!rdma_accept(server, offer(0)) && is_readable(client->channel->fd, PATIENCE_MS));
	destroy(server);
	await_rej(client);
	hear("server, with the response waiting", client);
	hear_nothing("server, with the response waiting, later", client);
	say("server, with the response waiting, QP", qp_state(client));
}

static struct rdma_cm_id *connected(struct rdma_cm_id *client, struct rdma_cm_id *listener)
{
	struct rdma_cm_id *server = with_qp(requested(with_qp(client), listener));
	MUST(!rdma_accept(server, NULL) && hear(NULL, client) && hear(NULL, server));
	return server;
}

static void ending(void)
{
	struct rdma_cm_id *listener = listening(RDMA_PS_TCP), *client = routed_to(listener);
	struct rdma_cm_id *server = connected(client, listener);
	called("disconnect", rdma_disconnect(client));
	hear("server", server);
	say("client's QP", qp_state(client));
	say("server's QP", qp_state(server));
	called("answer", rdma_disconnect(server));
	say("server's QP after its answer", qp_state(server));
	hear("client", client);
	called("disconnect again", rdma_disconnect(client));
	hear("client, later", client);
	hear("server, later", server);

	destroy(connected(client = routed_to(listener), listener));
	hear("peer destroyed", client);
}

static struct rdma_cm_id *endpoint(struct in_addr ip, uint16_t port, int flags)
{
	struct rdma_addrinfo hints = {.ai_flags = flags | RAI_NUMERICHOST, .ai_port_space = RDMA_PS_TCP}, *info;
	struct rdma_cm_id *id;
	MUST(!rdma_getaddrinfo(inet_ntoa(ip), text("%d", port), &hints, &info));
	MUST(!rdma_create_ep(&id, info, NULL, &(struct ibv_qp_init_attr){.cap = {4, 4, 1, 1, 0}}));
	rdma_freeaddrinfo(info);
	return keep(id);
}

static void *connect_and_wait(void *client)
{
	return (void *)(intptr_t)(rdma_connect(client, &(struct rdma_conn_param){.private_data = pattern, 3}) ? errno : 0);
}

static void synchronous(void)
{
	struct rdma_cm_id *client = id_on(NULL, RDMA_PS_TCP), *server;
	called("unknown address", rdma_resolve_addr(client, NULL, AT(absent, 0), ABSENT_MS));
	say("unknown address, event", described(client->event));
	called("migrate to no channel", rdma_migrate_id(client, NULL));
	called("request from a channel", rdma_get_request(listening(RDMA_PS_TCP), &server));

	struct rdma_cm_id *listener = endpoint(own, 7001, RAI_PASSIVE);
	client = endpoint(own, 7001, 0);
	say("new endpoint", described(client->event));
	called("nobody listens", rdma_connect(client, NULL));
	say("nobody listens, event", described(client->event));

	MUST(!rdma_listen(listener, 1));
	for (int accepts = 0; accepts <= 1; accepts++) {
		const char *name = accepts ? "accept" : "reject";
		pthread_t thread;
		void *error;
		MUST(!pthread_create(&thread, NULL, connect_and_wait, client = endpoint(own, 7001, 0)));
		MUST(!rdma_get_request(listener, &server));
		say(text("%s, request", name), described(keep(server)->event));
		called(name, accepts ? rdma_accept(server, offer(4)) : rdma_reject(server, pattern, 4));
		MUST(!pthread_join(thread, &error));
		status(text("%s, connect", name), (intptr_t)error);
		say(text("%s, client", name), described(client->event));
		say(text("%s, server", name), described(server->event));
	}
	// On Linux a synchronous disconnect returns only once the peer has answered it.
	MUST(!rdma_migrate_id(client, new_channel()) && !rdma_disconnect(client));
	called("disconnect", rdma_disconnect(server));
	say("disconnect, event", described(server->event));
}
