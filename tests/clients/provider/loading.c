/* The provider outlives the libfabric that loaded it, and needs none of its symbols. This program
 * is not linked with libfabric. Usage: loading PROVIDER_LIBRARY */
#include "harness.h"

#include <dlfcn.h>
#include <rdma/providers/fi_prov.h>
#include <sys/mman.h>

/* As an MPI does that has libfabric inside it, and exports none of it. */
static void load_directly(const char *path)
{
	struct fi_provider *(*entry)(void) = dlsym(dlopen(path, RTLD_NOW), "fi_prov_ini");
	struct fi_provider *provider = entry();
	struct fi_info *info;
	struct fid_fabric *fabric;
	TRUE(provider && !dlopen("libfabric.so.1", RTLD_NOW | RTLD_NOLOAD));
	OK(provider->getinfo(FI_VERSION(1, 17), NULL, NULL, 0, NULL, &info));
	EQUAL(info->ep_attr->type, FI_EP_RDM);
	OK(provider->fabric(info->fabric_attr, &fabric, NULL));
	OK(fi_close(&fabric->fid));
	provider->cleanup();
}

static void load_through_libfabric(void)
{
	void *library = dlopen("libfabric.so.1", RTLD_NOW);
	typeof(fi_getinfo) *getinfo = dlsym(library, "fi_getinfo");
	typeof(fi_freeinfo) *freeinfo = dlsym(library, "fi_freeinfo");
	struct fi_info *info;
	OK(getinfo(FI_VERSION(1, 17), NULL, NULL, 0, NULL, &info));
	OK(strcmp(info->fabric_attr->prov_name, "tagwire"));
	freeinfo(info);
	OK(dlclose(library));
	/* Takes the place where its code was, so that the next load goes elsewhere. */
	void *page = (void *)((uintptr_t)getinfo & -(uintptr_t)getpagesize());
	TRUE(mmap(page, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED);
}

int main(int argc, char **argv)
{
	EQUAL(argc, 2);
	load_directly(argv[1]);
	for (int i = 0; i < 3; i++)
		load_through_libfabric();
}
