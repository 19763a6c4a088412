#include "common/rpc/tls.h"

#include <openssl/evp.h>
#include <openssl/pem.h>
#include <openssl/x509.h>

#include <memory>

#include "absl/functional/function_ref.h"
#include "common/file.h"
#include "common/status.h"

namespace rankherd {
namespace {

using OwnedBio = std::unique_ptr<BIO, decltype(&BIO_free)>;
using OwnedCertificate = std::unique_ptr<X509, decltype(&X509_free)>;
using OwnedKey = std::unique_ptr<EVP_PKEY, decltype(&EVP_PKEY_free)>;

// This callback refuses to give a passphrase. Without it, OpenSSL would prompt on the terminal.
int NoPassphrase(char* /*buffer*/, int /*size*/, int /*writing*/, void* /*argument*/) { return -1; }

OwnedBio ReaderOf(const std::string& pem) {
  return {BIO_new_mem_buf(pem.data(), static_cast<int>(pem.size())), BIO_free};
}

OwnedCertificate FirstCertificate(const std::string& pem) {
  return {PEM_read_bio_X509(ReaderOf(pem).get(), nullptr, NoPassphrase, nullptr), X509_free};
}

absl::StatusOr<std::string> ReadPem(const fs::path& path) {
  absl::StatusOr<std::string> pem = ReadFile(path, 4 << 20);
  if (!pem.ok()) return Invalid(pem.status().message());
  return pem;
}

absl::StatusOr<std::string> ReadCertificates(const fs::path& path) {
  RH_ASSIGN(std::string pem, ReadPem(path));
  if (FirstCertificate(pem) == nullptr)
    return Invalid(path.string(), " holds no certificate in PEM");
  return pem;
}

std::string WrittenBy(absl::FunctionRef<void(BIO*)> write) {
  const OwnedBio memory(BIO_new(BIO_s_mem()), BIO_free);
  write(memory.get());
  char* data = nullptr;
  const auto size = static_cast<size_t>(BIO_get_mem_data(memory.get(), &data));
  return {data, size};
}

}  // namespace

absl::StatusOr<TlsIdentity> LoadTlsIdentity(const fs::path& certificate,
                                            const fs::path& private_key) {
  TlsIdentity identity;
  RH_ASSIGN(identity.certificate, ReadCertificates(certificate));
  RH_ASSIGN(identity.private_key, ReadPem(private_key));
  const OwnedKey key(
      PEM_read_bio_PrivateKey(ReaderOf(identity.private_key).get(), nullptr, NoPassphrase, nullptr),
      EVP_PKEY_free);
  if (key == nullptr)
    return Invalid(private_key.string(), " holds no private key in PEM, or one with a passphrase");
  const OwnedCertificate own = FirstCertificate(identity.certificate);
  if (X509_check_private_key(own.get(), key.get()) != 1)
    return Invalid(private_key.string(), " is not the key of ", certificate.string());
  return identity;
}

absl::StatusOr<TlsTrust> LoadTlsTrust(const fs::path& authorities) {
  RH_ASSIGN(std::string pem, ReadCertificates(authorities));
  return TlsTrust{.authorities = std::move(pem)};
}

absl::StatusOr<TlsIdentity> MakeWorkerIdentity() {
  const OwnedKey key(EVP_PKEY_Q_keygen(nullptr, nullptr, "EC", "P-256"), EVP_PKEY_free);
  const OwnedCertificate certificate(X509_new(), X509_free);
  const std::unique_ptr<X509_NAME, decltype(&X509_NAME_free)> name(X509_NAME_new(), X509_NAME_free);
  X509* const made = certificate.get();
  // The certificate lives only as long as its agent, so it is valid for all dates. That way, clock
  // skew between nodes cannot invalidate it.
  const bool done =
      key != nullptr && made != nullptr && name != nullptr &&
      X509_NAME_add_entry_by_txt(name.get(), "CN", MBSTRING_ASC,
                                 reinterpret_cast<const unsigned char*>(kWorkerTlsName.data()),
                                 static_cast<int>(kWorkerTlsName.size()), -1, 0) == 1 &&
      X509_set_subject_name(made, name.get()) == 1 && X509_set_issuer_name(made, name.get()) == 1 &&
      ASN1_INTEGER_set(X509_get_serialNumber(made), 1) == 1 &&
      ASN1_TIME_set_string_X509(X509_getm_notBefore(made), "19700101000000Z") == 1 &&
      ASN1_TIME_set_string_X509(X509_getm_notAfter(made), "99991231235959Z") == 1 &&
      X509_set_pubkey(made, key.get()) == 1 && X509_sign(made, key.get(), EVP_sha256()) > 0;
  if (!done) return absl::InternalError("OpenSSL could not make a certificate for the workers");
  return TlsIdentity{.certificate = WrittenBy([&](BIO* out) { PEM_write_bio_X509(out, made); }),
                     .private_key = WrittenBy([&](BIO* out) {
                       PEM_write_bio_PrivateKey(out, key.get(), nullptr, nullptr, 0, nullptr,
                                                nullptr);
                     })};
}

}  // namespace rankherd
