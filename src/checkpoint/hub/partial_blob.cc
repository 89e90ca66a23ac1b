#include "checkpoint/hub/partial_blob.h"

#include <openssl/evp.h>

#include <array>

#include "base/error.h"

namespace stretto {

PartialBlob::PartialBlob(const std::filesystem::path& path, const HubFile& expected)
    : expected_(expected), file_(path, File::Mode::kWrite), digest_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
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
  STRETTO_CHECK(EVP_DigestFinal_ex(digest_.get(), sum.data(), &length) == 1);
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
  if (!digest_ || EVP_DigestInit_ex(digest_.get(), in_git ? EVP_sha1() : EVP_sha256(), nullptr) != 1) {
    fail("OpenSSL cannot compute {}, which verifying a download needs", in_git ? "SHA-1" : "SHA-256");
  }
  if (in_git) digest(strformat("blob {}", expected_.size) + '\0');
}

void PartialBlob::digest(std::string_view bytes) {
  STRETTO_CHECK(EVP_DigestUpdate(digest_.get(), bytes.data(), bytes.size()) == 1);
}

}  // namespace stretto
