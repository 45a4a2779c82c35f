/* Convertors, which pack and unpack the datatypes that have gaps. */
#include "pml.h"

opal_convertor_t *new_convertor(void *buffer, size_t count, ompi_datatype_t *type, bool for_send)
{
    opal_convertor_t *local = ompi_mpi_local_convertor, *convertor = OBJ_NEW(opal_convertor_t);
    if (!convertor) return NULL;
    /* The program may free the type while the transfer is under way. */
    OBJ_RETAIN(type);
    if (for_send)
        opal_convertor_copy_and_prepare_for_send(local, &type->super, count, buffer, 0, convertor);
    else
        opal_convertor_copy_and_prepare_for_recv(local, &type->super, count, buffer, 0, convertor);
    return convertor;
}

void free_convertor(opal_convertor_t *convertor)
{
    opal_datatype_t *type = (opal_datatype_t *) convertor->pDesc;
    OBJ_RELEASE(convertor);
    OBJ_RELEASE(type);
}

void rewind_convertor(opal_convertor_t *convertor)
{
    size_t position = 0;
    opal_convertor_set_position(convertor, &position);
}

size_t tagwire_ompi_pack(opal_convertor_t *convertor, void *start, size_t len)
{
    struct iovec piece = {start, len};
    uint32_t pieces = 1;
    return opal_convertor_pack(convertor, &piece, &pieces, &len) < 0 ? 0 : len;
}

void tagwire_ompi_unpack(opal_convertor_t *convertor, void *start, size_t len)
{
    struct iovec piece = {start, len};
    uint32_t pieces = 1;
    opal_convertor_unpack(convertor, &piece, &pieces, &len);
}
