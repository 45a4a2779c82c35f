/* What the provider promises of names, attributes and objects, where no outside suite looks. */
#include "harness.h"

#include "../../../api/ofi/include/rdma/fi_ext_tagwire.h"

#include <arpa/inet.h>

TEST(an_unknown_source_is_an_error_that_carries_its_name)
{
	b->caps = FI_SOURCE | FI_SOURCE_ERR;
	open_node(a);
	open_node(b);
	OK(fi_recv(b->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, NULL));
	RETRY(fi_inject(a->ep, NULL, 0, introduce(a, b)), a, b);
	struct fi_cq_err_entry error = failure(b, a);
	EQUAL(error.err, FI_EADDRNOTAVAIL);
	EQUAL(introduce(b, b), 0);
	EQUAL(fi_av_insert(b->av, error.err_data, 1, NULL, 0, NULL), 1);
	EQUAL(source_of_message(a, 0, b), 1);
	source_of_message(b, 1, a);
}

TEST(a_directed_receive_passes_over_other_sources)
{
	b->caps = FI_SOURCE | FI_DIRECTED_RECV;
	open_pair(a, b);
	OK(fi_recv(b->ep, NULL, 0, NULL, introduce(b, b), b));
	EQUAL(source_of_message(a, 0, b), 0);
	RETRY(fi_inject(b->ep, NULL, 0, 1), a, b);
	TRUE(completion(b, a).op_context == b);
}

TEST(a_removed_index_is_refused_and_then_reused)
{
	a->caps = FI_SOURCE;
	open_pair(a, b);
	source_of_message(a, 0, b);
	OK(fi_av_remove(a->av, &(fi_addr_t){0}, 1, 0));
	EQUAL(fi_inject(a->ep, NULL, 0, 0), -FI_EINVAL);
	EQUAL(source_of_message(b, 0, a), FI_ADDR_NOTAVAIL);
	EQUAL(introduce(a, a), 0);
	EQUAL(source_of_message(a, 0, a), 0);
}

TEST(only_the_same_authorization_key_gets_in)
{
	struct node stranger = {.auth_key = "another 16 bytes"}, odd = {.auth_key = "short"};
	a->auth_key = b->auth_key = "the 16-byte key.";
	open_pair(a, b);
	source_of_message(a, 0, b);
	open_node(&stranger);
	/* On shm, a plain first send ends before its link is accepted or refused. */
	struct fi_msg message = {.addr = introduce(&stranger, b)};
	RETRY(fi_sendmsg(stranger.ep, &message, FI_DELIVERY_COMPLETE), &stranger, b);
	EQUAL(failure(&stranger, b).err, FI_ECONNREFUSED);
	EQUAL(fi_endpoint(a->domain, stranger.info, &odd.ep, NULL), -FI_EINVAL);
	close_node(&stranger);
	struct fi_info *hints = hints_for(&odd);
	EQUAL(fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &odd.info), -FI_ENODATA);
	fi_freeinfo(hints);
}

static void count_save(void *saves)
{
	++*(int *)saves;
}

TEST(endpoints_pause_restart_and_resume)
{
	int saves = 0;
	long sent = 42, received = 0;
	struct fi_tagwire_restart restart = {count_save, &saves};
	struct node *both[] = {a, b};
	open_pair(a, b);
	source_of_message(a, 0, b);
	EQUAL(fi_control(&a->ep->fid, FI_TAGWIRE_RESTART, &restart), -FI_EOPBADSTATE);
	OK(fi_recv(b->ep, &received, sizeof received, NULL, FI_ADDR_UNSPEC, b));
	for (int at = 0; at < 2; at++)
		RETRY(fi_control(&both[at]->ep->fid, FI_TAGWIRE_PAUSE, NULL), a, b);
	OK(fi_send(a->ep, &sent, sizeof sent, NULL, 0, a));
	for (int at = 0; at < 2; at++)
		OK(fi_control(&both[at]->ep->fid, FI_TAGWIRE_RESTART, &restart));
	for (int at = 0; at < 2; at++) {
		char name[512];
		struct fi_tagwire_moved moved = {0, name, sizeof name};
		OK(fi_getname(&both[at]->ep->fid, name, &moved.name_len));
		EQUAL(fi_control(&both[at]->ep->fid, FI_TAGWIRE_MOVED, &moved), -FI_EINVAL);
		OK(fi_control(&both[1 - at]->ep->fid, FI_TAGWIRE_MOVED, &moved));
	}
	TRUE(saves == 2 && received == 0);
	for (int at = 0; at < 2; at++)
		OK(fi_control(&both[at]->ep->fid, FI_TAGWIRE_RESUME, NULL));
	TRUE(completion(b, a).op_context == b && received == sent);
}

TEST(names_can_be_strings)
{
	a->addr_format = b->addr_format = FI_ADDR_STR;
	open_pair(a, b);
	char name[512], again[512], *names[] = {"nonsense", name};
	size_t len = 4;
	int errors[2];
	fi_addr_t addresses[2];
	EQUAL(fi_getname(&b->ep->fid, name, &len), -FI_ETOOSMALL);
	OK(fi_getname(&b->ep->fid, name, &len));
	EQUAL(fi_av_insert(a->av, names, 2, addresses, FI_SYNC_ERR, errors), 1);
	TRUE(errors[0] == FI_EINVAL && !errors[1] && addresses[0] == FI_ADDR_NOTAVAIL);
	OK(fi_av_lookup(a->av, addresses[1], again, &len));
	OK(strcmp(name, again));
	source_of_message(a, addresses[1], b);
}

TEST(a_node_and_service_find_an_endpoint)
{
	a->service = "4711";
	b->caps = FI_SOURCE;
	open_node(a);
	open_node(b);
	fi_addr_t addresses[2];
	EQUAL(fi_av_insertsym(b->av, "127.0.0.1", 1, "4710", 2, addresses, 0, NULL), 2);
	source_of_message(b, addresses[1], a);
	EQUAL(source_of_message(a, introduce(a, b), b), addresses[1]);
}

TEST(names_can_be_socket_addresses)
{
	a->addr_format = b->addr_format = FI_SOCKADDR_IN;
	b->caps = FI_SOURCE;
	open_pair(a, b);
	EQUAL(source_of_message(a, 0, b), 0);
}

TEST(what_is_in_use_or_not_offered_is_refused)
{
	open_node(a);
	EQUAL(fi_close(&a->cq->fid), -FI_EBUSY);
	EQUAL(fi_close(&a->av->fid), -FI_EBUSY);
	EQUAL(fi_close(&a->domain->fid), -FI_EBUSY);
	EQUAL(fi_close(&a->fabric->fid), -FI_EBUSY);
	EQUAL(fi_shutdown(a->ep, 0), -FI_ENOSYS);
	EQUAL(fi_passive_ep(a->fabric, a->info, &(struct fid_pep *){0}, NULL), -FI_ENOSYS);
	struct fid_ep *ep;
	OK(fi_endpoint(a->domain, a->info, &ep, NULL));
	EQUAL(fi_recv(ep, NULL, 0, NULL, FI_ADDR_UNSPEC, NULL), -FI_EOPBADSTATE);
	EQUAL(fi_enable(ep), -FI_ENOAV);
	OK(fi_close(&ep->fid));
}

TEST(a_server_can_answer_an_unknown_socket_address)
{
	a->addr_format = b->addr_format = FI_SOCKADDR_IN;
	b->caps = FI_SOURCE | FI_SOURCE_ERR;
	open_node(a);
	open_node(b);
	struct sockaddr_in name;
	OK(fi_getname(&a->ep->fid, &name, &(size_t){sizeof name}));
	fi_addr_t server = introduce(a, b);
	OK(fi_recv(b->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, NULL));
	RETRY(fi_inject(a->ep, NULL, 0, server), a, b);
	struct fi_cq_err_entry error = failure(b, a);
	TRUE(error.err == FI_EADDRNOTAVAIL && error.err_data_size == sizeof name);
	OK(memcmp(error.err_data, &name, sizeof name));
	EQUAL(fi_av_insert(b->av, error.err_data, 1, NULL, 0, NULL), 1);
	source_of_message(b, 0, a);
	EQUAL(source_of_message(a, server, b), 0);
}

/* What we offer for these hints, or null. */
static struct fi_info *offer(struct fi_info *hints, const char *node)
{
	struct fi_info *info = NULL;
	fi_getinfo(FI_VERSION(1, 17), node, NULL, FI_SOURCE * !!node, hints, &info);
	return info;
}

TEST(a_socket_address_of_any_family_follows_the_node)
{
	struct fi_info *hints = hints_for(a);
	/* The second is FI_SOCKADDR_IP, which the oldest headers lack. */
	for (uint32_t *format = (uint32_t[]){FI_SOCKADDR, 17, 0}; *format; format++) {
		hints->addr_format = *format;
		EQUAL(offer(hints, NULL)->addr_format, FI_SOCKADDR_IN);
		struct fi_info *info = offer(hints, "::1");
		TRUE(info->addr_format == FI_SOCKADDR_IN6 && info->src_addrlen == sizeof(struct sockaddr_in6));
		TRUE(IN6_IS_ADDR_LOOPBACK(&((struct sockaddr_in6 *)info->src_addr)->sin6_addr));
	}
	a->addr_format = b->addr_format = FI_SOCKADDR_IN6;
	b->caps = FI_SOURCE;
	open_pair(a, b);
	EQUAL(source_of_message(a, 0, b), 0);
}

TEST(hints_get_what_the_manual_lets_them_ask_for)
{
	struct fi_info *hints = hints_for(a), *plain = offer(hints, NULL);
	EQUAL(plain->domain_attr->control_progress, FI_PROGRESS_MANUAL);
	EQUAL(plain->tx_attr->msg_order & (FI_ORDER_SAW | FI_ORDER_WAS), 0);
	TRUE(plain->ep_attr->protocol & FI_PROV_SPECIFIC);
	TRUE(offer(plain, NULL));
	hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_STRICT;
	hints->tx_attr->op_flags = FI_MATCH_COMPLETE;
	hints->ep_attr->max_order_waw_size = -1;
	struct fi_info *strict = offer(hints, NULL);
	TRUE(strict && strict->ep_attr->max_order_waw_size == (size_t)-1);
	EQUAL(strict->tx_attr->msg_order & FI_ORDER_STRICT, FI_ORDER_STRICT);
	hints->ep_attr->protocol = FI_PROTO_RXM;
	TRUE(!offer(hints, NULL));
}

int main(void) {}
