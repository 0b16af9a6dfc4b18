// A peer, in a process of its own, that dies without ending its connections.
#include <signal.h>

static const char *peer_command;

// Leaves one connection established and one in mid-handshake, and dies. The
// arguments are the listener's port number, and "exit" or "kill".
static int be_peer(char **arguments)
{
	MUST(arguments[0] && arguments[1]);
	for (int is_second = 0; is_second <= 1; is_second++) {
		struct rdma_cm_id *id = id_on(NULL, RDMA_PS_TCP);
		// IPoIB may still be coming up on either port.
		for (int tries = 0; rdma_resolve_addr(id, NULL, AT(own, htons(atoi(arguments[0]))), 1000); tries++)
			MUST(tries < 200 && !usleep(200000));
		MUST(!rdma_resolve_route(id, PATIENCE_MS) && !rdma_migrate_id(id, new_channel()));
		MUST(!rdma_connect(is_second ? id : with_qp(id), offer(0)) && hear(NULL, id));
	}
	return strcmp(arguments[1], "kill") ? 0 : raise(SIGKILL);
}

static void outlive(const char *death)
{
	// The wildcard needs no active port, and this one may be down until the peer has opened its card.
	struct rdma_cm_id *listener = bound(RDMA_PS_TCP, any), *servers[2];
	MUST(!rdma_listen(listener, 2));
	FILE *peer = popen(text("exec %s %s --peer %d %s", peer_command, inet_ntoa(own),
		ntohs(rdma_get_src_port(listener)), death), "w");
	MUST(peer && is_readable(listener->channel->fd, 12 * PATIENCE_MS));
	for (int i = 0; i < 2; i++) {
		servers[i] = with_qp(hear(NULL, listener));
		MUST(!rdma_migrate_id(servers[i], new_channel()) && !rdma_accept(servers[i], NULL));
	}
	MUST(hear(NULL, servers[0]));
	say("wait status", text("%d", pclose(peer)));
	hear("established", servers[0]);
	say("established, QP", qp_state(servers[0]));
	called("established, disconnect", rdma_disconnect(servers[0]));
	hear("in mid-handshake", servers[1]);
	say("in mid-handshake, QP", qp_state(servers[1]));
}

static void exiting_peer(void)
{
	outlive("exit");
}

static void killed_peer(void)
{
	outlive("kill");
}
