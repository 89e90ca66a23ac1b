#include "checkpoint/hub/partial_blob.h"

#include <openssl/evp.h>

#include <array>

#include "base/error.h"
#include "checkpoint/hub/system_library.h"

namespace stretto {
namespace {

struct Crypto {
  const SystemLibrary library{"OpenSSL", {"libcrypto.so.3", "libcrypto.so.1.1", "libcrypto.3.dylib"}, "libssl3"};

#define STRETTO_CRYPTO_FUNCTION(member, name) decltype(name)* const member = library.find<decltype(name)>(#name)
  STRETTO_CRYPTO_FUNCTION(create, EVP_MD_CTX_new);
  STRETTO_CRYPTO_FUNCTION(destroy, EVP_MD_CTX_free);
  STRETTO_CRYPTO_FUNCTION(start, EVP_DigestInit_ex);
  STRETTO_CRYPTO_FUNCTION(update, EVP_DigestUpdate);
  STRETTO_CRYPTO_FUNCTION(finish, EVP_DigestFinal_ex);
  STRETTO_CRYPTO_FUNCTION(sha1, EVP_sha1);
  STRETTO_CRYPTO_FUNCTION(sha256, EVP_sha256);
};

const Crypto& crypto() {
  static const Crypto functions;
  return functions;
}

}  // namespace

PartialBlob::PartialBlob(const std::filesystem::path& path, const HubFile& expected)
    : expected_(expected), file_(path, File::Mode::kWrite), digest_(crypto().create(), crypto().destroy) {
  if (file_.size() > expected.size) file_.clear();
  start_digest();
  const MappedFile earlier(path);
  digest(as_text(earlier.bytes()));
  size_ = earlier.bytes().size();
}

void PartialBlob::append(std::string_view bytes) {
  file_.write_at(size_, bytes);
  digest(bytes);
  size_ += bytes.size();
}

void PartialBlob::restart() {
  file_.clear();
  size_ = 0;
  start_digest();
}

bool PartialBlob::finish() {
  std::array<unsigned char, EVP_MAX_MD_SIZE> sum{};
  unsigned length = 0;
  STRETTO_CHECK(crypto().finish(digest_.get(), sum.data(), &length) == 1);
  std::string hex;
  for (unsigned i = 0; i < length; ++i) hex += strformat("{:02x}", sum[i]);
  if (hex != expected_.etag()) {
    restart();
    return false;
  }
  file_.sync();
  return true;
}

void PartialBlob::start_digest() {
  const bool in_git = expected_.lfs_sha256.empty();
  if (!digest_ || crypto().start(digest_.get(), in_git ? crypto().sha1() : crypto().sha256(), nullptr) != 1) {
    fail("OpenSSL cannot compute {}, which verifying a download needs", in_git ? "SHA-1" : "SHA-256");
  }
  if (in_git) digest(strformat("blob {}", expected_.size) + '\0');
}

void PartialBlob::digest(std::string_view bytes) {
  STRETTO_CHECK(crypto().update(digest_.get(), bytes.data(), bytes.size()) == 1);
}

}  // namespace stretto
