/* Open MPI 5.0's headers include the three in this folder, but its install leaves them out. These
 * stand in for them: each name is the POSIX one under another name. */
#pragma once

#include <pthread.h>

#include "opal/class/opal_object.h"
#include "opal/constants.h"

#define opal_thread_internal_mutex_t pthread_mutex_t
#define opal_thread_internal_mutex_lock pthread_mutex_lock
#define opal_thread_internal_mutex_trylock pthread_mutex_trylock
#define opal_thread_internal_mutex_unlock pthread_mutex_unlock

#define opal_thread_internal_cond_t pthread_cond_t
#define opal_thread_internal_cond_signal pthread_cond_signal
