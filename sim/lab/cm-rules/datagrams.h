// The UDP port space.

static void lookups(void)
{
	struct rdma_cm_id *client = routed_to(bound(RDMA_PS_UDP, own));
	MUST(!rdma_connect(client, offer(0)));
	hear("nobody listens", client);
	called("second lookup", rdma_connect(client, offer(0)));

	struct rdma_cm_id *listener = listening(RDMA_PS_UDP);
	client = with_qp(routed_to(listener));
	say("new QP", qp_state(client));
	called("look up with 181", rdma_connect(client, offer(181)));
	called("look up with 180", rdma_connect(client, offer(180)));
	struct rdma_cm_id *server = hear("request", listener);
	struct rdma_conn_param answer = {pattern, 136, .qp_num = 0x123};
	called("accept with 136", rdma_accept(server, &answer));
	hear("answer", client);
	called("accept again", rdma_accept(server, &answer));
	called("disconnect", rdma_disconnect(client));
	say("QP after that", qp_state(client));

	server = requested(client = routed_to(listener), listener);
	called("accept with 137", rdma_accept(server, offer(137)));
	hear("client after 137", client);
	server = requested(client = routed_to(listener), listener);
	called("reject with 137", rdma_reject(server, pattern, 137));
	called("reject with 136", rdma_reject(server, pattern, 136));
	hear("rejection", client);
	destroy(requested(client = routed_to(listener), listener));
	hear("server destroyed", client);
	MUST(!rdma_connect(client = routed_to(listener), offer(0)) && is_readable(listener->channel->fd, PATIENCE_MS));
	destroy(listener);
	hear("listener destroyed", client);
}

static void multicast(void)
{
	struct sockaddr *address = AT((struct in_addr){inet_addr("224.1.2.3")}, 0);
	called("join with no device", rdma_join_multicast(bound(RDMA_PS_UDP, any), address, NULL));
	struct rdma_cm_id *id = with_qp(bound(RDMA_PS_UDP, own));
	called("leave before joining", rdma_leave_multicast(id, address));
	called("join", rdma_join_multicast(id, address, pattern));
	struct rdma_cm_event *event = next_event(id, PATIENCE_MS);
	say("event", described(event));
	MUST(event);
	say("MGID", inet_ntop(AF_INET6, &event->param.ud.ah_attr.grh.dgid, (char[INET6_ADDRSTRLEN]){0}, INET6_ADDRSTRLEN));
	MUST(!rdma_ack_cm_event(event));
	called("leave", rdma_leave_multicast(id, address));
	called("leave again", rdma_leave_multicast(id, address));
}
