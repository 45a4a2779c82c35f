/* The provider on the stand-in libibverbs, with its two usual cards. */
#include "harness.h"

#include <dlfcn.h>
#include <sys/mman.h>

static long count(const char *card, const char *what)
{
	long (*ask)(const char *, const char *) = dlsym(dlopen("libibverbs.so.1", RTLD_NOW), "stand_in_count");
	return ask(card, what);
}

TEST(a_domain_name_chooses_the_card)
{
	struct node absent = {.domain_name = "mlx5_0:2"};
	struct fi_info *hints = hints_for(&absent);
	EQUAL(fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &absent.info), -FI_ENODATA);
	fi_freeinfo(hints);
	a->domain_name = "mlx5_1";
	b->domain_name = "mlx5_1:1";
	open_pair(a, b);
	OK(strcmp(b->info->domain_attr->name, b->domain_name));
	source_of_message(a, 0, b);
	TRUE(count("mlx5_0", "pairs") == 0 && count("mlx5_1", "pairs") >= 2);
}

TEST(registered_memory_is_registered_once)
{
	static char from[1 << 17], to[sizeof from];
	struct fid_mr *source, *target;
	a->mr_mode = b->mr_mode = FI_MR_LOCAL | FI_MR_ALLOCATED;
	open_pair(a, b);
	EQUAL(a->info->domain_attr->mr_mode, FI_MR_ALLOCATED);
	OK(fi_mr_reg(a->domain, from, sizeof from, FI_SEND, 0, 0, 0, &source, NULL));
	OK(fi_mr_reg(b->domain, to, sizeof to, FI_RECV, 0, 0, 0, &target, NULL));
	long before = count("mlx5_0", "registrations");
	for (int round = 1; round < 10; round++) {
		memset(from, round, sizeof from);
		OK(fi_recv(b->ep, to, sizeof to, NULL, FI_ADDR_UNSPEC, NULL));
		RETRY(fi_send(a->ep, from, sizeof from, NULL, 0, NULL), a, b);
		completion(b, a);
		completion(a, b);
		OK(memcmp(from, to, sizeof from));
	}
	EQUAL(count("mlx5_0", "registrations") - before, 2);
	OK(fi_close(&source->fid));
	OK(fi_close(&target->fid));
}

TEST(memory_that_may_be_remapped_is_not_kept_registered)
{
	static char to[1 << 17];
	char *from = mmap(NULL, sizeof to, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	struct fid_mr *local, *remote;
	open_pair(a, b);
	OK(fi_mr_reg(a->domain, from, sizeof to, FI_SEND, 0, 0, 0, &local, NULL));
	OK(fi_mr_reg(a->domain, from, sizeof to, FI_REMOTE_READ, 0, 1, 0, &remote, NULL));
	long before = count("mlx5_0", "registrations");
	OK(fi_recv(b->ep, to, sizeof to, NULL, FI_ADDR_UNSPEC, NULL));
	RETRY(fi_send(a->ep, from, sizeof to, NULL, 0, NULL), a, b);
	completion(b, a);
	completion(a, b);
	RETRY(fi_read(b->ep, to, sizeof to, NULL, 0, 0, 1, NULL), b, a);
	completion(b, a);
	EQUAL(count("mlx5_0", "registrations"), before);
	OK(fi_close(&local->fid));
	OK(fi_close(&remote->fid));
}

int main(void) {}
