// Finished images, in the browser's IndexedDB, so that they outlast a reload. The server keeps no list of them.

const STORE = "images";
let database = null;

function open() {
  return new Promise((resolve, reject) => {
    // A proxy may show several servers at one origin, each under its own path.
    const request = indexedDB.open(`seqpar ${location.pathname}`, 1);
    request.onupgradeneeded = () => request.result.createObjectStore(STORE, { keyPath: "id" });
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

/** The result of the request that `makeRequest` makes of the store, once its transaction has been committed. */
async function transact(mode, makeRequest) {
  database ??= open();
  const transaction = (await database).transaction(STORE, mode);
  const request = makeRequest(transaction.objectStore(STORE));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

export const readAll = () => transact("readonly", (store) => store.getAll());
export const write = (job) => transact("readwrite", (store) => store.put(job));
export const remove = (job) => transact("readwrite", (store) => store.delete(job.id));
